"""Says how much the cache could give up, and gives it up."""

from abc import abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any

from unified_cache.adapter.parts import Parts
from unified_cache.core.node import FULL, STATE

# Freeing window slots costs the same for one victim as for several, and more than all the rest.
_BATCH_VICTIMS = 4
_BATCH_SHARE = 64


class Eviction(Parts):
    _allocating = False

    def _for_allocation(self, evict: Callable[[Any], Any], request: Any) -> Any:
        """Unlike a plain call to `evict`, an allocation does not mind getting a little more."""
        self._allocating = True
        try:
            return evict(request)
        finally:
            self._allocating = False

    def _evict(
        self, amounts: list[tuple[int, int]], satisfied: Callable[[], bool] | None = None
    ) -> list[int]:
        """Evict up to an amount from each pool in turn. Return what every pool has given up."""
        tier, started = self._tier, perf_counter()
        if self._host is not None:
            self._host.before_evicting(amounts)
        before = [component.size for component in tier.components]
        if satisfied is None:
            for pool, amount in amounts:
                if amount > 0:
                    tier.evict(pool, amount - before[pool] + tier.components[pool].size)
                    if self._allocating and tier.windows and self._policy.evicts_ahead:
                        gone = before[pool] - tier.components[pool].size
                        ahead = tier.evictable(pool) // _BATCH_SHARE - gone
                        tier.evict_ahead(pool, ahead, _BATCH_VICTIMS)
            self._free_evicted()
        else:
            targets = [(pool, before[pool] - amount) for pool, amount in amounts if amount > 0]
            while not satisfied() and (next_pool := self._next_pool(targets)) is not None:
                tier.evict(next_pool, 1)
                self._free_evicted()
        freed = [size - part.size for size, part in zip(before, tier.components, strict=True)]
        if freed[FULL] > 0 and (metrics := self.monitor.metrics) is not None:
            metrics.evictions.append((freed[FULL], perf_counter() - started))
        return freed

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
        tree = self._tier.tree
        return 0 if self._pools.all_window else tree.size - tree.locked

    def full_protected_size(self) -> int:
        return 0 if self._pools.all_window else self._tier.tree.locked

    def evictable_size(self) -> int:
        tree = self._tier.tree
        return tree.size - tree.locked

    def protected_size(self) -> int:
        return self._tier.tree.locked

    def mamba_evictable_size(self) -> int:
        return self._tier.evictable(STATE)

    def mamba_protected_size(self) -> int:
        return self._tier.states.locked

    def total_size(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        return self._tier.tree.size, sum(part.size for part in self._tier.components[STATE:])
