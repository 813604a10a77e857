"""Reasons for a resume point to be evicted last, whatever the policy says. None prevents it."""

from enum import IntEnum
from functools import lru_cache

from unified_cache.core.node import Node


class Protection(IntEnum):
    """Each outweighs all that follow it."""

    ALSO_ON_DEVICE = 0
    """Of a host point. Under write-back it is negative: the point can be copied again."""
    SESSION = 1
    """Counts the open sessions that end there."""
    QUEUED = 2
    """A queued request would resume there."""


Level = tuple[int, ...]
"""An amount of each `Protection`. The lowest level goes first."""

UNPROTECTED: Level = (0,) * len(Protection)


class Protections(dict[Node, Level]):
    """The levels of the nodes that have any. Call `Tier.reorder` after lowering one."""

    def add(self, node: Node, kind: Protection, amount: int = 1) -> None:
        if (level := _changed(self.pop(node, UNPROTECTED), kind, amount)) is not UNPROTECTED:
            self[node] = level


@lru_cache(maxsize=256)  # few levels occur, and every request changes one twice
def _changed(level: Level, kind: Protection, amount: int) -> Level:
    amounts = list(level)
    amounts[kind] += amount
    return tuple(amounts) if any(amounts) else UNPROTECTED
