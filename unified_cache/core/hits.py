"""Counts the requests that have used each node, for whoever goes by that."""

from unified_cache.core.attempt import Attempt
from unified_cache.core.node import Node
from unified_cache.core.tier import Tier, TierObserver


class HitCounts(TierObserver):
    """A request counts once, at the deepest node of its prefix. A node that goes hands it up."""

    def __init__(self) -> None:
        self._hits: dict[Node, int] = {}

    def hits(self, node: Node) -> int:
        return self._hits.get(node, 0)

    def reached(self, attempt: Attempt, node: Node) -> None:
        if attempt.point in self._hits:
            self._hits[attempt.point] -= 1
        self._hits[node] = self.hits(node) + 1

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._hits[copy] = max(self.hits(copy), self.hits(original))

    def retiring(self, node: Node) -> None:
        self._hits[node.parent] = self.hits(node.parent) + self._hits.pop(node, 0)
