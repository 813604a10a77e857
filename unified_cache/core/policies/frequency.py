"""Least often reused first, by counts that survive eviction."""

from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy, last_use


class Frequency(Policy):
    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return node.record.reuses if node.record else 0, last_use(pool, node)
