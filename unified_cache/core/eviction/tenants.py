"""How much of each pool each tenant has, and the cap on a tenant's share."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush

from unified_cache.core.eviction.queue import Entry, EvictionQueue, Protections, Rank
from unified_cache.core.tree.key import Namespace
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL

TenantOf = Callable[[Namespace], str]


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


# Makes a tenant that has more than its share of a pool pay for the room that anyone needs.
#
# Nothing is evicted for the cap's own sake, so a tenant may fill a pool that nobody else wants.

# A tenant that has sent none of this many requests no longer wants the room.
IDLE_ADMISSIONS = 1 << 14
# The largest tenants may have only what running requests hold. Past this many, the policy chooses.
_MOST_TRIED = 4


class TenantCap(RankedHoldings):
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
            self._cap.wants_room(idle)  # it has retained the rest, or a session holds it
        for turn, tenant in enumerate(payers, -_MOST_TRIED):
            if (entry := self._first_of(tenant)) is not None:
                return turn, entry
        victim = super().peek()
        return None if victim is None else (0, self.entries[victim])

    def _first_of(self, tenant: str) -> Entry | None:
        queue = self.of_tenant.get(tenant)
        return None if queue is None or (victim := queue.peek()) is None else queue.entries[victim]
