"""Lets several ranks run on a CPU."""


def install() -> None:
    pass
