"""Copies between device and host through SGLang's transfer controller."""

from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from torch import Tensor

from unified_cache.adapter.host.ranks import Ranks
from unified_cache.adapter.pools import Pools, concatenate
from unified_cache.core.mirror import Parcel
from unified_cache.core.node import FULL, STATE, WINDOW
from unified_cache.core.tier import Tier


class Transfers:
    """Queues copies, and closes what each one `holds` once every rank has finished it."""

    def __init__(self, cache: Any, pools: Pools, ranks: Ranks, windows: list[Any]) -> None:
        self.writes: dict[int, ExitStack] = {}
        self.loads: dict[int, ExitStack] = {}
        self._cache = cache
        self._controller = cache.cache_controller
        self._host_pools = cache.host_pool_group
        self._pools = pools
        self._ranks = ranks
        self._windows = windows
        self._names = {FULL: None, STATE: PoolName.MAMBA, **dict(enumerate(windows, WINDOW))}
        self._numbers = count(1)
        self._loaded_windows: list[Any] = []

    def host_shortfall(self, pool: int, slots: int) -> int:
        """How much the host must evict from a pool to have that many slots."""
        entry = self._host_pools.get_entry(self._names[pool])
        if entry.host_pool.shared_allocation_domain is not None and entry.host_evict_fn:
            return 0  # only the controller can weigh pools that share their memory
        return max(slots - entry.host_pool.available_size(), 0)

    def write(self, parcel: Parcel, holds: ExitStack) -> Parcel | None:
        """Allocate host slots and queue the copy. None if the host has no room."""
        kv = self._pools.no_slots if parcel.kv is None else parcel.kv
        parts = {
            name: PoolTransfer(name=name, device_indices=self._pools.window_source(number, slots))
            for number, (name, slots) in enumerate(zip(self._windows, parcel.windows, strict=True))
            if slots is not None
        }
        if parcel.state is not None:
            parts[PoolName.MAMBA] = PoolTransfer(name=PoolName.MAMBA, device_indices=parcel.state)
        number, extra = next(self._numbers), self.with_sidecars(list(parts.values()), len(kv) > 0)
        host_kv = self._controller.write(kv, node_id=number, extra_pools=extra, flush=False)
        if host_kv is None:
            return None
        self.writes[number] = holds
        return self._parcel(host_kv, {name: part.host_indices for name, part in parts.items()})

    def load(
        self, parcel: Parcel, holds: ExitStack, state_copy: tuple[Tensor, Tensor] | None
    ) -> Parcel | None:
        """Allocate device slots and queue the copy. None if the device has no room.

        `state_copy` names one more copy of a state: its host slot and its device slot.
        """
        kv = torch.empty(0, dtype=torch.int64) if parcel.kv is None else parcel.kv
        if len(kv) and not self._pools.make_room_for_load(self._cache, len(kv)):
            return None
        wanted = [*zip(self._windows, parcel.windows, strict=True), (PoolName.MAMBA, parcel.state)]
        parts = {
            name: PoolTransfer(name=name, host_indices=slots)
            for name, slots in wanted
            if slots is not None
        }
        copies = list(parts.values())
        if state_copy is not None:
            source, target = state_copy
            copies.append(
                PoolTransfer(name=PoolName.MAMBA, host_indices=source, device_indices=target)
            )
        number, extra = next(self._numbers), self.with_sidecars(copies, len(kv) > 0)
        device_kv = self._controller.load(host_indices=kv, node_id=number, extra_pools=extra)
        if device_kv is None:
            return None
        self.loads[number] = holds
        for copy in copies:
            if copy.name == PoolName.MAMBA:
                self._pools.restart_replay(copy.device_indices)
        self._loaded_windows = [parts.get(name) for name in self._windows]
        return self._parcel(device_kv, {name: part.device_indices for name, part in parts.items()})

    def aim_last_load(self) -> None:
        """Call once its window slots are bound to their FULL partners, which may rename them."""
        for number, part in enumerate(self._loaded_windows):
            if part is not None:
                part.device_indices = self._pools.window_target(number, part.device_indices)
        self._loaded_windows = []

    def with_sidecars(self, parts: list[Any], has_kv: bool) -> list[Any] | None:
        """Add the pools that are indexed like another one, such as a draft model's KV."""
        present = {part.name for part in parts} | ({PoolName.KV} if has_kv else set())
        sidecars = [
            PoolTransfer(
                name=spec.pool_name,
                hit_policy=spec.hit_policy,
                indices_from_pool=spec.indices_from_pool,
            )
            for spec in self._cache.sidecar_pool_specs
            if spec.indices_from_pool in present
        ]
        return parts + sidecars or None

    def _parcel(self, kv: Tensor, parts: dict[Any, Tensor]) -> Parcel:
        # Allocators return views, which would keep their whole free lists alive.
        own = {name: slots.clone() for name, slots in parts.items()}
        return Parcel(
            kv.clone(), [own.get(name) for name in self._windows], own.get(PoolName.MAMBA)
        )

    def free(self, tier: Tier) -> None:
        """Return what the host tier has given up."""
        lists = tier.freed, tier.states.freed, *(window.freed for window in tier.windows)
        for name, freed in zip(self._names.values(), lists, strict=True):
            if freed:
                self._host_pools.free(concatenate(freed), pool=name)
                freed.clear()

    def poll(self) -> None:
        """Every rank must call this equally often."""
        controller = self._controller
        controller.start_writing()
        queues = controller.ack_write_queue, controller.ack_load_queue
        writes, loads = self._ranks.agree([_finished(queue) for queue in queues])
        self._complete(controller.ack_write_queue, writes, self.writes, "backup")
        self._complete(controller.ack_load_queue, loads, self.loads, "load_back")

    def finish_writes(self) -> None:
        """Wait for all writes. No agreement is needed, since every rank waits for the same."""
        if self.writes:
            self._controller.start_writing()
            queue = self._controller.ack_write_queue
            self._complete(queue, len(queue), self.writes, "backup")

    def finish_loads(self) -> None:
        """Likewise for the loads that have started. The rest wait for their batch."""
        queue = self._controller.ack_load_queue
        self._complete(queue, len(queue), self.loads, "load_back")

    def wait_for_streams(self) -> None:
        """Call before the pools are cleared or unmapped: a copy would go on using them."""
        for ack in (*self._controller.ack_write_queue, *self._controller.ack_load_queue):
            ack.finish_event.synchronize()

    def _complete(
        self, queue: list[Any], how_many: int, holds: dict[int, ExitStack], what: str
    ) -> None:
        for _ in range(how_many):
            ack = queue.pop(0)
            ack.finish_event.synchronize()
            for number in ack.node_ids:
                holds.pop(number).close()
            if self._cache.metrics_collector is not None:
                _report(self._cache.metrics_collector, ack, what)


def _finished(queue: list[Any]) -> int:
    return next((at for at, ack in enumerate(queue) if not ack.finish_event.query()), len(queue))


def _report(collector: Any, ack: Any, what: str) -> None:
    for pool, tokens in (ack.num_tokens_by_pool or {}).items():
        getattr(collector, f"increment_{what}_num_tokens")(num_tokens=tokens, pool=pool)
    getattr(collector, f"increment_{what}_num_bytes")(ack.num_bytes)
    if ack.timing_enabled:
        seconds = ack.start_event.elapsed_time(ack.finish_event) / 1000
        getattr(collector, f"observe_{what}_duration")(seconds)
