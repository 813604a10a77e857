"""Lets the host tier run on a CPU."""


def install() -> None:
    pass
