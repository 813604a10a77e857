"""The mamba component: the recurrent state at the end of each resume point."""

from unified_cache.core.tree.node import Meter, Node
from unified_cache.core.tree.slots import STATE, Backlog, Slots, untracked


class States:
    def __init__(self) -> None:
        self.size = 0
        self.locks: dict[Node, int] = {}
        self.backlog = Backlog()
        self.meter: Meter | None = None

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

    def put(self, node: Node, state: Slots) -> None:
        node.state = untracked(state, self.size)
        self.size += 1
        if self.meter is not None:
            self.meter(STATE, node, 1)

    def can_free(self, node: Node) -> bool:
        return node.state is not None and node not in self.locks

    def free(self, node: Node) -> None:
        assert node.state is not None
        self.backlog.add(node.state, 1)
        node.state = None
        self.size -= 1
        if self.meter is not None:
            self.meter(STATE, node, -1)
