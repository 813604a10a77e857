"""Parks a request in SGLang's host pools while a decode server has no room for it.

A parked request belongs to no tree. Each copy is waited for, so that every rank takes and returns
host slots at the same step, and no device slot is reused under a copy.
"""

from collections.abc import Callable
from dataclasses import replace

from sglang.srt.managers.cache_controller import CacheOperation
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from torch import Tensor

from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req
from unified_cache.host.pools import HostPools
from unified_cache.settings import StartupError

BACKUP_FLAG = "--disaggregation-decode-retraction-backup host_pool"


class Retraction:
    def __init__(
        self, host: HostPools, pools: Pools, has_state: bool, evict_host: Callable[[int], int]
    ) -> None:
        """A request `has_state` even if the tree keeps none."""
        self._host = host
        self._pools = pools
        self._has_state = has_state
        self._evict_host = evict_host

    def validate(self) -> None:
        if (obstacle := self._obstacle()) is not None:
            raise StartupError(f"{BACKUP_FLAG} cannot be used {obstacle}.")

    def _obstacle(self) -> str | None:
        pools, entries = self._pools, self._host.group.entry_map
        needed = [PoolName.KV, *pools.window_host_pools[: len(pools.windows)]]
        if self._has_state:
            needed.append(PoolName.MAMBA)
        if pools.all_window or any(name not in entries for name in needed):
            return "with this model, since SGLang builds no host pool for a part of it"
        for spec in self._host.sidecars:
            sidecar, source = entries[spec.pool_name], entries[spec.indices_from_pool]
            if sidecar.host_pool.logical_size < source.host_pool.logical_size:
                return f"while the {spec.pool_name} host pool is smaller than the one it follows"
        return None

    def back_up(self, req: Req) -> RetractionBackup | None:
        """Copy all that the request needs to go on. None if the host has no room."""
        controller = self._host.controller
        kv, parts = self._device_slots(req)
        with_sidecars = self._host.with_sidecars(parts, has_kv=True)
        room = controller.allocate_host_transfers(kv, with_sidecars, reclaim=self._evict_host)
        if room is None:
            return None
        host_kv, parts = room
        engine = controller.l2_transfer_engine
        if controller.write_fence_stream is not None:
            engine.device_to_host_stream.wait_stream(controller.write_fence_stream)
        slots = controller._move_write_operation(_operation(host_kv, kv, parts))
        engine.submit_device_to_host(controller._l2_transfers(*slots)).finish_event.synchronize()
        return RetractionBackup(
            host_indices=host_kv,
            pool_transfers=[replace(part, device_indices=None) for part in parts or ()],
        )

    def restore(self, req: Req, backup: RetractionBackup) -> None:
        """Fill the request's new slots, and give the backup up."""
        controller = self._host.controller
        kv, targets = self._device_slots(req)
        target_of = {PoolName.KV: kv, **{part.name: part.device_indices for part in targets}}
        parts = [
            replace(part, device_indices=target_of[part.indices_from_pool or part.name])
            for part in backup.pool_transfers or ()
        ]
        slots = controller._move_op_indices(_operation(backup.host_indices, kv, parts))
        controller.l2_transfer_engine.submit_host_to_device(
            controller._l2_load_transfers(*slots),
            transfer_layer_id_max=controller.transfer_layer_id_max,
        ).finish_event.synchronize()
        self.discard(backup)

    def discard(self, backup: RetractionBackup) -> None:
        self._host.group.free(backup.host_indices)
        self._host.group.release_transfers(backup.pool_transfers)

    def _device_slots(self, req: Req) -> tuple[Tensor, list[PoolTransfer]]:
        """The request's FULL slots, and its windows and state, in whole pages."""
        pools = self._pools
        page, length = pools.page, req.seqlen - 1
        kv = pools.whole_pages(req.kv, 0, length)
        parts = []
        for number, window in enumerate(pools.windows):
            start = max(length - window, 0) // page * page
            slots = pools.window_source(number, kv[start:])
            parts.append(PoolTransfer(name=pools.window_host_pools[number], device_indices=slots))
        if self._has_state:
            state = req.kv.mamba_pool_idx.unsqueeze(0)
            parts.append(PoolTransfer(name=PoolName.MAMBA, device_indices=state))
        return kv, parts


def _operation(host: Tensor, device: Tensor, parts: list[PoolTransfer] | None) -> CacheOperation:
    return CacheOperation(host, device, node_id=-1, pool_transfers=parts or None)
