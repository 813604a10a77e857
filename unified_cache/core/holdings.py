"""How much of each pool each tenant has."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush

from unified_cache.core.key import Namespace
from unified_cache.core.node import Node
from unified_cache.core.slots import FULL

TenantOf = Callable[[Namespace], str]
Meter = Callable[[int, Node, int], None]
"""Told a pool, a node, and how many slots of that pool the node has gained."""


class Holdings:
    """A tenant that has nothing is forgotten."""

    def __init__(self, tenant_of: TenantOf, pools: int) -> None:
        self.tenant_of = tenant_of
        self.slots: dict[str, list[int]] = {}
        self._pools = pools

    def add(self, pool: int, node: Node, slots: int) -> None:
        tenant = self.tenant_of(node.namespace)
        held = self.slots.get(tenant)
        if held is None:
            held = self.slots[tenant] = [0] * self._pools
        held[pool] += slots
        if not any(held):
            del self.slots[tenant]


class RankedHoldings(Holdings):
    """It also knows who has the most. Pools that share one memory are ranked together, in bytes."""

    def __init__(self, tenant_of: TenantOf, pools: int, slot_bytes: tuple[int, ...]) -> None:
        super().__init__(tenant_of, pools)
        self.weights = slot_bytes or (1,) * pools
        self.rankings = [Ranking() for _ in range(1 if slot_bytes else pools)]

    def ranking(self, pool: int) -> "Ranking":
        return self.rankings[pool if len(self.rankings) > 1 else FULL]

    def add(self, pool: int, node: Node, slots: int) -> None:
        super().add(pool, node, slots)
        self.ranking(pool).add(self.tenant_of(node.namespace), slots * self.weights[pool])


class Ranking:
    """Tenants by an amount, in a heap that is corrected at its top."""

    def __init__(self) -> None:
        self.total = 0
        self._amounts: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []

    def add(self, tenant: str, change: int) -> None:
        self.total += change
        if amount := self._amounts.pop(tenant, 0) + change:
            self._amounts[tenant] = amount
        if change > 0:
            heappush(self._heap, (-amount, tenant))
        if len(self._heap) > 2 * len(self._amounts):
            self._heap = [(-amount, tenant) for tenant, amount in self._amounts.items()]
            heapify(self._heap)

    def above(self, limit: float, most: int) -> list[str]:
        """The `most` largest of the tenants that have more than `limit`, largest first."""
        heap, found = self._heap, dict[str, int]()
        while heap and -heap[0][0] > limit and len(found) < most:
            queued, tenant = heappop(heap)
            amount = self._amounts.get(tenant, 0)
            if amount == -queued:
                found[tenant] = amount
            elif 0 < amount < -queued:
                heappush(heap, (-amount, tenant))
        for tenant, amount in found.items():
            heappush(heap, (-amount, tenant))
        return list(found)
