"""Least recently used first."""

from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy, last_use


class Lru(Policy):
    def rank(self, pool: int, node: Node) -> float:
        return last_use(pool, node)
