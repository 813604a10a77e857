"""Reasons for a resume point to be evicted early or late, whatever the policy says. None prevents
an eviction.
"""

from enum import IntEnum
from functools import lru_cache

from unified_cache.core.node import Node


class Protection(IntEnum):
    """Each outweighs all that follow it."""

    ALSO_ON_DEVICE = 0
    """Of a host point. Under write-back it is negative: the point can be copied again."""
    SESSION = 1
    """Counts the open sessions that end there."""
    RETAINED = 2
    """A client has asked for it to be kept."""
    QUEUED = 3
    """A queued request would resume there."""
    RELEASED = 4
    """Negative: its client has said that nobody will continue it."""
    PRIORITY = 5
    """Of the requests that have used it, counted from that of the server's first request."""


Level = tuple[float, ...]
"""An amount of each `Protection`. The lowest level goes first."""

UNPROTECTED: Level = (0,) * len(Protection)


class Protections(dict[Node, Level]):
    """The levels of the nodes that have any. Call `Tier.reorder` after lowering one."""

    def add(self, node: Node, kind: Protection, amount: float = 1) -> None:
        if (level := _changed(self.pop(node, UNPROTECTED), kind, amount)) is not UNPROTECTED:
            self[node] = level

    def amount(self, node: Node, kind: Protection) -> float:
        return self.get(node, UNPROTECTED)[kind]

    def put(self, node: Node, kind: Protection, amount: float) -> None:
        level = self.pop(node, UNPROTECTED)
        if any(level := (*level[:kind], amount, *level[kind + 1 :])):
            self[node] = level

    def is_awaited(self, node: Node) -> bool:
        """Whether somebody is known to be coming back for it."""
        return node in self and any(self[node][Protection.SESSION : Protection.RELEASED])


@lru_cache(maxsize=256)  # few levels occur, and every request changes one twice
def _changed(level: Level, kind: Protection, amount: float) -> Level:
    amounts = list(level)
    amounts[kind] += amount
    return tuple(amounts) if any(amounts) else UNPROTECTED
