"""Drops the lowest-ranked resume points when SGLang needs room.

Freeing many window slots costs little more than freeing one. So unless the policy keeps to stock's
ways, an allocation evicts a few more points than it must, and the next ones need no eviction.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter, mul
from time import perf_counter

from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.core.policies.base import Policy
from unified_cache.core.tree.slots import FULL, STATE

# A batch has at most this many more victims, and one part in so many of what is evictable. What it
# frees lies idle for a while, which costs hits. For a model with states, see `Traits`.
_BATCH_VICTIMS = 4
_BATCH_SHARE = 256
# A prefill that is under way gets room for this much more of its prompt in one go.
_MOST_UPCOMING = 1 << 15
# In shared memory that share is of the bytes. Where a free's cost grows with its size, only so many
# tokens' worth is freed before it is needed.
_LEAST_TOKENS = 2048
_CACHED, _IN_BACKLOG = attrgetter("size"), attrgetter("backlog.size")

Amounts = list[tuple[int, int]]
"""Pools, in the order in which to evict from them, each with a number of slots."""


class Evictor:
    def __init__(self, *, reclaimer: Reclaimer, policy: Policy, setup: Setup) -> None:
        self._device, self._host = reclaimer.device, reclaimer.host
        self._reclaimer = reclaimer
        self._policy = policy
        self._monitor = setup.monitor
        self._frees_as_needed = setup.traits.compacts_slowly
        self._share = setup.traits.batch_share if setup.pools.has_state else _BATCH_SHARE
        self._upcoming = 0
        self._in_batches = bool(self._device.windows) and not policy.keeps_to_stock
        # Unless it keeps to stock, a policy ranks shared memory per byte, so any pool can pay.
        self._slot_bytes = () if policy.keeps_to_stock else self._device.shape.slot_bytes

    def expect(self, tokens: int) -> None:
        """After its next chunk, a prefill will need that many more FULL slots."""
        if not self._policy.keeps_to_stock:
            self._upcoming = min(tokens, _MOST_UPCOMING)

    def evict(
        self,
        amounts: Amounts,
        satisfied: Callable[[], bool] | None = None,
        allocating: bool = False,
        likely: Amounts | None = None,
    ) -> list[int]:
        """Evict up to an amount from each pool in turn, or until `satisfied`. Return what every
        pool has got back. An allocation does not mind getting a little more.

        In shared memory the policy may first take the amounts' bytes from any pool. Where they are
        only limits, `likely` is about what it takes to be satisfied.
        """
        parts, started = self._device.components, perf_counter()
        if self._host is not None:
            self._host.before_evicting(amounts)
        cached, backlog = list(map(_CACHED, parts)), list(map(_IN_BACKLOG, parts))
        targets = [
            (pool, cached[pool] + backlog[pool] - amount)
            for pool, amount in amounts
            if amount > backlog[pool]
        ]
        if satisfied is None:
            self._shrink(targets, cached, allocating)
        elif not (self._slot_bytes and self._take_bytes(amounts, satisfied, likely or amounts)):
            self._reclaimer.free_all()
            while not satisfied() and (next_pool := self._next_pool(targets)) is not None:
                self._device.evict(next_pool, 1)
                self._reclaimer.free_all()
        if (evicted := cached[FULL] - parts[FULL].size) > 0:
            self._monitor.evicted(evicted, perf_counter() - started)
        return [
            max(cached[pool] + backlog[pool] - part.size - part.backlog.size, 0)
            for pool, part in enumerate(parts)
        ]

    def _shrink(self, targets: Amounts, before: list[int], allocating: bool) -> None:
        device, in_batches = self._device, allocating and self._in_batches
        for pool, size in targets:
            part = device.components[pool]
            device.evict(pool, part.size - size)
            if allocating and pool == FULL and self._upcoming > 0:
                ahead, self._upcoming = self._upcoming - (size - part.size), 0
                device.evict_ahead(pool, ahead, 2 * _BATCH_VICTIMS)
            elif in_batches:
                ahead = (part.size - part.locked) // self._share - (before[pool] - part.size)
                device.evict_ahead(pool, ahead, _BATCH_VICTIMS)
        self._reclaimer.free_all()
        if in_batches:
            self._reclaimer.let_frees_wait()

    def _take_bytes(self, amounts: Amounts, satisfied: Callable[[], bool], likely: Amounts) -> bool:
        """Free the amounts' bytes from whichever pools rank lowest. Return whether that was enough,
        which it may not be while a transfer keeps pages in place.

        To give one pool's free bytes to another, SGLang moves a page into each of its holes. So a
        long victim's KV is freed only as it is needed, and the rest waits in the backlog.
        """
        device, cost = self._device, self._slot_bytes
        wanted, step = (sum(cost[pool] * n for pool, n in each) for each in (amounts, likely))
        cached = self._bytes(part.size - part.locked for part in device.components)
        batch = max(cached // self._share, 1)
        step = max(step, min(batch, _LEAST_TOKENS * cost[FULL])) if self._frees_as_needed else batch
        self._reclaimer.keep_spares(batch)
        while not satisfied():
            spare = min(device.states.backlog.size, device.states.backlog.slack) * cost[STATE]
            if wanted <= 0 or (ready := self._drop_cheapest(step + spare) - spare) <= 0:
                return False
            later = min(max(ready - step, 0) // cost[FULL], device.backlog.size)
            later = later - later % device.shape.page if self._frees_as_needed else 0
            self._reclaimer.free_due(keep=later)
            wanted -= ready - later * cost[FULL]
        return True

    def _drop_cheapest(self, wanted: int) -> int:
        """Drop points until the backlogs have so many bytes. Return how many they have."""
        device = self._device
        while (ready := self._bytes(map(_IN_BACKLOG, device.components))) < wanted:
            victims = [
                (first, pool) for pool, queue in device.queues.items() if (first := queue.first())
            ]
            if not victims:
                break
            (_, entry), pool = min(victims)
            if device.protections.is_awaited(entry[-1]) and self._reclaimer.has_any_to_free():
                break
            device.evict(pool, 1)
        return ready

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum(map(mul, self._slot_bytes, slots))

    def _next_pool(self, targets: Amounts) -> int | None:
        """The pool to evict from next, of those that are still above their targets."""
        device, ranks = self._device, []
        for pool, size in targets:
            queue = device.queues.get(pool) if device.components[pool].size > size else None
            if queue is not None and (first := queue.first()) is not None:
                tenants_turn, (level, *_, victim) = first
                ranks.append((tenants_turn, level, self._policy.rank(pool, victim), pool))
        if not ranks:
            return None
        return (min(ranks) if self._policy.ranks_across_pools else ranks[0])[-1]
