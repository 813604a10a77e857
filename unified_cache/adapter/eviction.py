"""Gives up cached slots when SGLang needs room."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.reclaim import Reclaimer
from unified_cache.core.policies.base import Policy
from unified_cache.core.protection import UNPROTECTED
from unified_cache.core.slots import FULL
from unified_cache.core.tier import Tier

# Freeing window slots costs the same for one victim as for several, and more than all the rest.
_BATCH_VICTIMS = 4
_BATCH_SHARE = 64

Amounts = list[tuple[int, int]]
"""Pools, in the order in which to evict from them, each with a number of slots."""


@dataclass(eq=False)
class Evictor:
    _device: Tier
    _host: HostTier | None
    _policy: Policy
    _reclaimer: Reclaimer
    _monitor: Monitor

    def __post_init__(self) -> None:
        self._in_batches = bool(self._device.windows) and self._policy.frees_in_batches

    def evict(
        self,
        amounts: Amounts,
        satisfied: Callable[[], bool] | None = None,
        allocating: bool = False,
    ) -> list[int]:
        """Evict up to an amount from each pool in turn, or until `satisfied`. Return what every
        pool has got back. An allocation does not mind getting a little more.
        """
        parts, started = self._device.components, perf_counter()
        if self._host is not None:
            self._host.before_evicting(amounts)
        cached = [part.size for part in parts]
        waiting = [part.freed.size for part in parts]
        sizes = [
            (pool, cached[pool] + waiting[pool] - amount)
            for pool, amount in amounts
            if amount > waiting[pool]
        ]
        if satisfied is None:
            self._shrink(sizes, cached, allocating and self._in_batches)
        else:
            self._reclaimer.free_all()
            while not satisfied() and (next_pool := self._next_pool(sizes)) is not None:
                self._device.evict(next_pool, 1)
                self._reclaimer.free_all()
        if (evicted := cached[FULL] - parts[FULL].size) > 0:
            self._monitor.evicted(evicted, perf_counter() - started)
        return [cached[pool] + waiting[pool] - part.size for pool, part in enumerate(parts)]

    def _shrink(self, sizes: Amounts, before: list[int], in_batches: bool) -> None:
        device = self._device
        for pool, size in sizes:
            part = device.components[pool]
            device.evict(pool, part.size - size)
            if in_batches:
                ahead = (part.size - part.locked) // _BATCH_SHARE - (before[pool] - part.size)
                device.evict_ahead(pool, ahead, _BATCH_VICTIMS)
        self._reclaimer.free_all()
        if in_batches:
            self._reclaimer.let_frees_wait()

    def _next_pool(self, sizes: Amounts) -> int | None:
        device = self._device
        ranks = [
            (device.protections.get(victim, UNPROTECTED), self._policy.rank(pool, victim), pool)
            for pool, size in sizes
            if device.components[pool].size > size
            and pool in device.queues
            and (victim := device.queues[pool].peek())
        ]
        if not ranks:
            return None
        return (min(ranks) if self._policy.ranks_across_pools else ranks[0])[-1]
