"""Says how much the cache could give up, and gives it up."""

from abc import abstractmethod
from collections.abc import Callable
from time import perf_counter

from unified_cache.adapter.parts import Parts
from unified_cache.core.node import FULL, STATE

# Freeing window slots costs the same for one victim as for several, and more than all the rest.
_BATCH_VICTIMS = 4
_BATCH_SHARE = 64
_MOST_WAITING = 1 << 15


class Eviction(Parts):
    def _evict(
        self,
        amounts: list[tuple[int, int]],
        satisfied: Callable[[], bool] | None = None,
        allocating: bool = False,
    ) -> list[int]:
        """Evict up to an amount from each pool in turn. Return what every pool has got back.

        Unlike a plain call to `evict`, an allocation does not mind getting a little more.
        """
        tier, started = self._tier, perf_counter()
        if self._host is not None:
            self._host.before_evicting(amounts)
        cached = [part.size for part in tier.components]
        waiting = [part.freed.size for part in tier.components]
        targets = [
            (pool, cached[pool] + waiting[pool] - amount)
            for pool, amount in amounts
            if amount > waiting[pool]
        ]
        if satisfied is None:
            in_batches = allocating and tier.windows and self._policy.frees_in_batches
            for pool, target in targets:
                part = tier.components[pool]
                tier.evict(pool, part.size - target)
                if in_batches:
                    ahead = (part.size - part.locked) // _BATCH_SHARE - (cached[pool] - part.size)
                    tier.evict_ahead(pool, ahead, _BATCH_VICTIMS)
            self._free_evicted()
            if in_batches:
                self._let_frees_wait()
        else:
            self._free_evicted()
            while not satisfied() and (next_pool := self._next_pool(targets)) is not None:
                tier.evict(next_pool, 1)
                self._free_evicted()
        evicted = cached[FULL] - tier.tree.size
        if evicted > 0 and (metrics := self.monitor.metrics) is not None:
            metrics.evictions.append((evicted, perf_counter() - started))
        return [cached[n] + waiting[n] - part.size for n, part in enumerate(tier.components)]

    def _let_frees_wait(self) -> None:
        """The pools are full, so other frees can go with the next eviction."""
        tier = self._tier
        if not tier.freed.slack and self._pools.frees_can_wait():
            tier.freed.slack = _MOST_WAITING
            for window in tier.windows:
                window.freed.slack = _MOST_WAITING

    def _next_pool(self, targets: list[tuple[int, int]]) -> int | None:
        tier = self._tier
        ranks = [
            (victim.shield, self._policy.rank(pool, victim), pool)
            for pool, target in targets
            if tier.components[pool].size > target
            and pool in tier.queues
            and (victim := tier.queues[pool].first())
        ]
        if not ranks:
            return None
        return (min(ranks) if self._policy.ranks_across_pools else ranks[0])[-1]

    def _free_evicted(self) -> None:
        if self._host is not None:
            self._host.settle()
        self._pools.free(self._tier)

    @abstractmethod
    def _evict_a_state(self) -> None:
        """Make room for one more state, if anything can be evicted."""

    # Accounting

    def full_evictable_size(self) -> int:
        return 0 if self._pools.all_window else self._tier.evictable(FULL)

    def full_protected_size(self) -> int:
        return 0 if self._pools.all_window else self.protected_size()

    def evictable_size(self) -> int:
        return self._tier.evictable(FULL)

    def protected_size(self) -> int:
        held = (len(slots) for pieces in self._tier.held.values() for slots in pieces)
        return self._tier.tree.locked + sum(held)

    def mamba_evictable_size(self) -> int:
        return self._tier.evictable(STATE)

    def mamba_protected_size(self) -> int:
        return self._tier.states.locked

    def total_size(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        return self._tier.tree.size, sum(part.size for part in self._tier.components[STATE:])
