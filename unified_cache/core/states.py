"""The mamba component: the recurrent state at the end of each resume point."""

from unified_cache.core.backlog import Backlog
from unified_cache.core.node import Node
from unified_cache.core.slots import Slots


class States:
    def __init__(self) -> None:
        self.slots: dict[Node, Slots] = {}
        self.locks: dict[Node, int] = {}
        self.freed = Backlog()

    @property
    def size(self) -> int:
        return len(self.slots)

    @property
    def locked(self) -> int:
        return len(self.locks)

    def lock(self, node: Node) -> None:
        self.locks[node] = self.locks.get(node, 0) + 1

    def unlock(self, node: Node) -> None:
        if self.locks[node] == 1:
            del self.locks[node]
        else:
            self.locks[node] -= 1

    def can_free(self, node: Node) -> bool:
        return node in self.slots and node not in self.locks

    def free(self, node: Node) -> None:
        self.freed.add(self.slots.pop(node), 1)
