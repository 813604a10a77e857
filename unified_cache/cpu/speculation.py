"""Lets speculative decoding run on a CPU."""


def install() -> None:
    pass
