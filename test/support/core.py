"""The core with lists for slots, and no engine."""

from itertools import chain, count

from unified_cache.core.counters import Counters
from unified_cache.core.tree.integrity import check_integrity
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.tier import Shape, Tier


def join(pieces):
    return list(chain.from_iterable(pieces))


def tokens(start, length):
    return list(range(start, start + length))


def loose_node(number, end=1):
    """A node in no tree."""
    return Node(number, None, (), 0, end, b"", ())


class ListTier(Tier):
    """Slots are numbered from 0 in the order of storing, and the oldest point is evicted first."""

    def __init__(self, **shape):
        super().__init__(Shape(**shape), lambda pool, node: node.used, join, Counters())
        self._slots, self._clock = count(), count(1)

    def store(self, prefix, namespace=()):
        """Leave a resume point at the end of a prefix, and return its node."""
        key, tree = Key(prefix, namespace), self.tree
        node = tree.cut(*tree.descend(tree.root, key, key.length))
        if node.end < key.length:
            slots = [next(self._slots) for _ in range(node.end, key.length)]
            node = tree.append(node, key, key.length, slots)
        starts = [window.start_for(node.end) for window in self.windows]
        for window, first in zip(self.windows, starts, strict=True):
            for holder, start, _ in window.gaps(node, first):
                window.fill(holder, start)
        node.used = next(self._clock)
        needs_state = self.shape.has_state and node.state is None
        self.make_point(node, starts, [f"state {node.end}"] if needs_state else None)
        check_integrity(self)
        return node

    def hit(self, prefix, namespace=()):
        node = self.point_at(self.match(Key(prefix, namespace)))
        check_integrity(self)
        return node.end
