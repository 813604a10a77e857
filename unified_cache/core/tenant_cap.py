"""Makes a tenant that has more than its share of a pool pay for the room that anyone needs.

Nothing is evicted for the cap's own sake, so a tenant may fill a pool that nobody else wants.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from unified_cache.core.holdings import RankedHoldings, TenantOf
from unified_cache.core.node import Node
from unified_cache.core.protection import Protections
from unified_cache.core.queue import Entry, EvictionQueue, Rank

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
