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
        before = [(part.size, part.freed.size) for part in tier.components]
        targets = []
        for pool, amount in amounts:
            cached, waiting = before[pool]
            if amount > waiting:
                targets.append((pool, cached + waiting - amount))
        if satisfied is not None:
            self._free_evicted()
            while not satisfied() and (next_pool := self._next_pool(targets)) is not None:
                tier.evict(next_pool, 1)
                self._free_evicted()
        elif allocating and tier.windows and self._policy.frees_in_batches:
            self._evict_a_batch(targets, before)
        else:
            for pool, target in targets:
                tier.evict(pool, tier.components[pool].size - target)
            self._free_evicted()
        evicted = before[FULL][0] - tier.tree.size
        if evicted > 0 and (metrics := self.monitor.metrics) is not None:
            metrics.evictions.append((evicted, perf_counter() - started))
        return [sum(held) - part.size for held, part in zip(before, tier.components, strict=True)]

    def _evict_a_batch(self, targets: list[tuple[int, int]], before: list[tuple[int, int]]) -> None:
        """Evict a little ahead, and from now on let other frees wait for the next eviction."""
        tier = self._tier
        for pool, target in targets:
            part = tier.components[pool]
            tier.evict(pool, part.size - target)
            gone = before[pool][0] - part.size
            tier.evict_ahead(pool, (part.size - part.locked) // _BATCH_SHARE - gone, _BATCH_VICTIMS)
        self._free_evicted()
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
        return 0 if self._pools.all_window else self._tier.tree.locked

    def evictable_size(self) -> int:
        return self._tier.evictable(FULL)

    def protected_size(self) -> int:
        return self._tier.tree.locked

    def mamba_evictable_size(self) -> int:
        return self._tier.evictable(STATE)

    def mamba_protected_size(self) -> int:
        return self._tier.states.locked

    def total_size(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        return self._tier.tree.size, sum(part.size for part in self._tier.components[STATE:])
