"""The order in which one pool gives up its nodes."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any

from unified_cache.core.node import Node

Entry = tuple[int, Any, int, int, Node]


class EvictionQueue:
    """A heap that is corrected lazily.

    A rank may rise, and a node may be locked, without notice: both are found out at the top.
    Only a fall in rank, or a node that becomes evictable again, needs `push`.
    """

    def __init__(self, rank: Callable[[Node], Any], evictable: Callable[[Node], bool]) -> None:
        self.evictable = evictable
        self.heap: list[Entry] = []
        self.entries: dict[Node, Entry] = {}
        self._rank = rank

    def push(self, node: Node) -> None:
        queued = self.entries.get(node)
        if self.evictable(node):
            entry = node.shield, self._rank(node), -node.end, node.id, node
            if queued is None or entry < queued:
                self.entries[node] = entry
                heappush(self.heap, entry)
                if len(self.heap) > 2 * len(self.entries):
                    self._compact()
        elif queued is not None:
            self.discard(node)

    def restore(self, node: Node) -> None:
        """Like `push`, for a node whose rank has not fallen."""
        if node not in self.entries:
            self.push(node)

    def discard(self, node: Node) -> None:
        if self.entries.pop(node, None) and len(self.heap) > 2 * len(self.entries):
            self._compact()

    def first(self) -> Node | None:
        """The next victim, which stays queued."""
        while self.heap:
            queued = self.heap[0]
            node = queued[-1]
            if self.entries.get(node) is not queued:
                heappop(self.heap)
            elif not self.evictable(node):
                heappop(self.heap)
                self.discard(node)
            elif (entry := (node.shield, self._rank(node), -node.end, node.id, node)) > queued:
                self.entries[node] = entry
                heapreplace(self.heap, entry)
            else:
                return node
        return None

    def _compact(self) -> None:
        self.heap = list(self.entries.values())
        heapify(self.heap)
