"""The order in which one pool gives up its resume points: by protection, then by rank."""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from heapq import heapify, heappop, heappush, heapreplace
from itertools import islice

from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import untracked


class Protection(IntEnum):
    """Reasons for a resume point to be evicted early or late, whatever its rank. None prevents an
    eviction. Each outweighs all that follow it.
    """

    ALSO_ON_DEVICE = 0
    """A host point that the device has too. Negative under write-back, which can copy it again."""
    SESSION = 1
    """Counts the open sessions that end there."""
    RETAINED = 2
    """A client has asked for it to be kept."""
    QUEUED = 3
    """A queued request would resume there."""
    RELEASED = 4
    """Negative: its client has said that nobody will continue it."""
    PRIORITY = 5
    """The highest priority that has used it, relative to that of the server's first request."""


Level = tuple[float, ...]
"""An amount of each `Protection`. The lowest level goes first."""

# If `gc.freeze` came before the collector had seen this tuple, it would stay tracked for good, and
# so would every entry of a queue.
UNPROTECTED: Level = untracked((0,) * len(Protection))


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


Rank = float | tuple[float, ...]
Entry = tuple[Level, Rank, int, int, Node]

# Nodes whose rank has fallen are entered when a victim is needed. Past this many, a batch is
# entered at once, so that no single call takes long.
MOST_FALLEN = 256
_BATCH = 16


class EvictionQueue:
    """A heap that is corrected lazily.

    A rank may rise, and a node may be locked, without notice: both are found out at the top.
    A node that becomes evictable again needs `restore`, and one whose rank falls `demote`.
    """

    def __init__(
        self,
        rank: Callable[[Node], Rank],
        evictable: Callable[[Node], bool],
        protections: Protections,
    ) -> None:
        self.evictable = evictable
        self.heap: list[Entry] = []
        self.entries: dict[Node, Entry] = {}
        self.fallen: dict[Node, None] = {}
        self._rank = rank
        self._level = protections.get

    def push(self, node: Node) -> None:
        queued = self.entries.get(node)
        if self.evictable(node):
            entry = self._level(node, UNPROTECTED), self._rank(node), -node.end, node.id, node
            if queued is None or entry < queued:
                self.entries[node] = entry
                heappush(self.heap, entry)
                if len(self.heap) > 2 * len(self.entries):
                    self._compact()
        elif queued is not None:
            self.discard(node)

    def demote(self, node: Node) -> None:
        """A rank falls often as a point ages, and matters only once the pool is short."""
        if node not in self.entries:
            self.push(node)
            return
        self.fallen[node] = None
        if len(self.fallen) >= MOST_FALLEN:
            self._push_fallen(_BATCH)

    def restore(self, node: Node) -> None:
        if node not in self.entries:
            self.push(node)

    def discard(self, node: Node) -> None:
        self.fallen.pop(node, None)
        if self.entries.pop(node, None) and len(self.heap) > 2 * len(self.entries):
            self._compact()

    def peek(self) -> Node | None:
        """The next victim, which stays queued."""
        if self.fallen:
            self._push_fallen(MOST_FALLEN)
        while self.heap:
            queued = self.heap[0]
            node = queued[-1]
            if self.entries.get(node) is not queued:
                heappop(self.heap)
            elif not self.evictable(node):
                heappop(self.heap)
                self.discard(node)
            else:
                entry = self._level(node, UNPROTECTED), self._rank(node), -node.end, node.id, node
                if entry <= queued:
                    return node
                self.entries[node] = entry
                heapreplace(self.heap, entry)
        return None

    def first(self) -> tuple[int, Entry] | None:
        """Where the next victim stands among those of other pools. The lowest goes first."""
        victim = self.peek()
        return None if victim is None else (0, self.entries[victim])

    def _push_fallen(self, most: int) -> None:
        for node in list(islice(self.fallen, most)):
            del self.fallen[node]
            self.push(node)

    def _compact(self) -> None:
        self.heap = list(self.entries.values())
        heapify(self.heap)
