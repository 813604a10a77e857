"""Counts each tenant's slots, and makes one that is over its share pay for the room that any needs.

With a share of 0.5, a tenant that has 70% of a pool loses its own lowest-ranked points until it is
down to half, whatever the others' ranks. Nothing is evicted for the cap's own sake, so a tenant may
fill a pool that nobody else wants.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush

from unified_cache.core.eviction.queue import Entry, EvictionQueue, Protections, Rank
from unified_cache.core.tree.key import Namespace
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL

TenantOf = Callable[[Namespace], str]


class TenantSizes:
    """The slots that each tenant has of each pool. One that has none is forgotten."""

    def __init__(self, tenant_of: TenantOf, pools: int) -> None:
        self.tenant_of = tenant_of
        self.slots: dict[str, list[int]] = {}
        self._pools = pools

    def add(self, pool: int, node: Node, slots: int) -> None:
        tenant = self.tenant_of(node.namespace)
        sizes = self.slots.get(tenant)
        if sizes is None:
            sizes = self.slots[tenant] = [0] * self._pools
        sizes[pool] += slots
        if not any(sizes):
            del self.slots[tenant]


class RankedTenantSizes(TenantSizes):
    """Also knows which tenant has the most. Pools in shared memory count together, in bytes."""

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


# A tenant that has sent none of the last this many requests is idle, and is evicted from first.
IDLE_ADMISSIONS = 1 << 14
# A tenant over its share may have only locked slots. After this many such, the policy chooses.
_MOST_TRIED = 4


class TenantCap(RankedTenantSizes):
    """`share` is of what the cache holds in a pool, since running requests take the rest."""

    def __init__(
        self, share: float, tenant_of: TenantOf, pools: int, slot_bytes: tuple[int, ...]
    ) -> None:
        super().__init__(tenant_of, pools, slot_bytes)
        self._share = share
        self._admissions = 0
        self._last_seen: OrderedDict[str, int] = OrderedDict()

    def add(self, pool: int, node: Node, slots: int) -> None:
        super().add(pool, node, slots)
        tenant = self.tenant_of(node.namespace)
        if tenant in self.slots:
            self._last_seen.setdefault(tenant, self._admissions)
        else:
            self._last_seen.pop(tenant, None)

    def admitted(self, tenant: str) -> None:
        self._admissions += 1
        self.wants_room(tenant)

    def wants_room(self, tenant: str) -> None:
        if tenant in self._last_seen:
            self._last_seen[tenant] = self._admissions
            self._last_seen.move_to_end(tenant)

    def payers(self, pool: int) -> list[str]:
        """The tenants that are over the cap, largest first."""
        ranking = self.ranking(pool)
        return ranking.above(self._share * ranking.total, _MOST_TRIED)

    def idle_tenant(self) -> str | None:
        tenant, seen = next(iter(self._last_seen.items()))
        return tenant if self._admissions - seen > IDLE_ADMISSIONS else None


class CappedQueue(EvictionQueue):
    """Every node is also in a queue of its tenant's."""

    def __init__(
        self,
        rank: Callable[[Node], Rank],
        evictable: Callable[[Node], bool],
        protections: Protections,
        cap: TenantCap,
        pool: int,
    ) -> None:
        super().__init__(rank, evictable, protections)
        self.of_tenant: dict[str, EvictionQueue] = {}
        self._new_queue = partial(EvictionQueue, rank, evictable, protections)
        self._is_awaited = protections.is_awaited
        self._cap = cap
        self._pool = pool

    def push(self, node: Node) -> None:
        super().push(node)
        if node in self.entries:
            tenant = self._cap.tenant_of(node.namespace)
            if tenant not in self.of_tenant:
                self.of_tenant[tenant] = self._new_queue()
            self.of_tenant[tenant].push(node)

    def restore(self, node: Node) -> None:
        self.push(node)  # only its tenant's queue may have found it locked

    def demote(self, node: Node) -> None:
        self.push(node)  # its tenant's queue must hear of it at once

    def discard(self, node: Node) -> None:
        super().discard(node)
        tenant = self._cap.tenant_of(node.namespace)
        if (queue := self.of_tenant.get(tenant)) is not None:
            queue.discard(node)
            if not queue.entries:
                del self.of_tenant[tenant]

    def peek(self) -> Node | None:
        first = self.first()
        return None if first is None else first[1][-1]

    def first(self) -> tuple[int, Entry] | None:
        payers = self._cap.payers(self._pool)
        while payers and (idle := self._cap.idle_tenant()) is not None:
            entry = self._first_of(idle)
            if entry is not None and not self._is_awaited(entry[-1]):
                return -_MOST_TRIED - 1, entry
            self._cap.wants_room(idle)  # a retain or a session protects all that it has
        for turn, tenant in enumerate(payers, -_MOST_TRIED):
            if (entry := self._first_of(tenant)) is not None:
                return turn, entry
        victim = super().peek()
        return None if victim is None else (0, self.entries[victim])

    def _first_of(self, tenant: str) -> Entry | None:
        queue = self.of_tenant.get(tenant)
        return None if queue is None or (victim := queue.peek()) is None else queue.entries[victim]
