"""Parks a request in SGLang's host pools while a decode server has no room for it.

A parked request belongs to no tree. Each copy is waited for, so that every rank takes and returns
host slots at the same step, and no device slot is reused under a copy.
"""

from dataclasses import replace
from typing import Any

from sglang.srt.managers.cache_controller import CacheOperation
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from torch import Tensor

from unified_cache.adapter import StartupError
from unified_cache.adapter.pools import Pools

_FLAG = "--disaggregation-decode-retraction-backup host_pool"


class Retraction:
    """The part of SGLang's prefix-cache interface that `_FLAG` uses."""

    cache_controller: Any
    host_pool_group: Any
    sidecar_pool_specs: list[Any]
    evict_host: Any
    supports_mamba: Any
    _pools: Pools

    @property
    def nonblocking_retraction_backup(self) -> bool:
        """SGLang 1.0.1 sets it where a backup need not be waited for, then logs what it reads."""
        return False

    @nonblocking_retraction_backup.setter
    def nonblocking_retraction_backup(self, allowed: bool) -> None:
        """Waiting is right either way."""

    def validate_retraction_host_capacity(self) -> None:
        if (obstacle := self._retraction_obstacle()) is not None:
            raise StartupError(f"{_FLAG} cannot be used {obstacle}.")

    def _retraction_obstacle(self) -> str | None:
        pools, entries = self._pools, self.host_pool_group.entry_map
        needed = [PoolName.KV, *pools.window_host_pools[: len(pools.shape.windows)]]
        if self.supports_mamba():
            needed.append(PoolName.MAMBA)
        if pools.all_window or any(name not in entries for name in needed):
            return "with this model, since SGLang builds no host pool for a part of it"
        if _keeps_keys_by_row(pools.allocator.get_kvcache()):
            return "with this model, since no host pool holds its indexer's newest keys"
        if self.supports_mamba():
            # In both cases the slot does not hold the state after the request's last token.
            if not get_schedule().disable_overlap_schedule and get_parallel().pp_size == 1:
                return "on a mamba model without --disable-overlap-schedule"
            mamba = get_exec().mamba
            if mamba.enable_linear_replayssm or mamba.enable_linear_replayssm_spec:
                return "with ReplaySSM"
        for spec in self.sidecar_pool_specs:
            sidecar, source = entries[spec.pool_name], entries[spec.indices_from_pool]
            if sidecar.host_pool.logical_size < source.host_pool.logical_size:
                return f"while the {spec.pool_name} host pool is smaller than the one it follows"
        return None

    def backup_kv_cache(self, req: Any) -> Any:
        """Copy all that the request needs to go on. None if the host has no room."""
        controller = self.cache_controller
        kv, parts = self._device_slots(req)
        parts += [
            PoolTransfer(
                name=spec.pool_name,
                hit_policy=spec.hit_policy,
                indices_from_pool=spec.indices_from_pool,
            )
            for spec in self.sidecar_pool_specs
        ]
        room = controller.allocate_host_transfers(kv, parts or None, reclaim=self.evict_host)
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

    def restore_kv_cache(self, req: Any, backup: Any) -> None:
        """Fill the request's new slots, and give the backup up."""
        controller = self.cache_controller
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
        self.discard_kv_cache_backup(backup)

    def start_restore_kv_cache(self, req: Any, backup: Any, *, copy_stream: Any = None) -> None:
        """SGLang 1.0.1's name. The request gets no event to wait for, as it is whole on return."""
        if copy_stream is not None:  # a forward pass there may still write the reused slots
            self.cache_controller.l2_transfer_engine.host_to_device_stream.wait_stream(copy_stream)
        self.restore_kv_cache(req, backup)

    def finish_restore_kv_cache(self, req: Any) -> None:
        """Nothing is left to wait for."""

    def discard_kv_cache_backup(self, backup: Any) -> None:
        self.host_pool_group.free(backup.host_indices)
        self.host_pool_group.release_transfers(backup.pool_transfers)

    def _device_slots(self, req: Any) -> tuple[Tensor, list[Any]]:
        """The request's FULL slots, and its windows and state, in whole pages."""
        pools = self._pools
        page, length = pools.shape.page, req.seqlen - 1
        kv = pools.whole_pages(req.kv, 0, length)
        parts = []
        for number, window in enumerate(pools.shape.windows):
            first = max(length - window, 0) // page * page
            slots = pools.window_source(number, kv[first:])
            parts.append(PoolTransfer(name=pools.window_host_pools[number], device_indices=slots))
        if self.supports_mamba():
            state = req.kv.mamba_pool_idx.unsqueeze(0)
            parts.append(PoolTransfer(name=PoolName.MAMBA, device_indices=state))
        return kv, parts


def _keeps_keys_by_row(kv_pool: Any) -> bool:
    """An indexer that compresses keys in groups keeps the open group by request, not by slot."""
    attention = getattr(kv_pool, "full_kv_pool", kv_pool)
    return isinstance(kv_pool, QSATokenToKVPool) or getattr(attention, "kpool_use_compress", False)


def _operation(host: Tensor, device: Tensor, parts: list[Any] | None) -> Any:
    return CacheOperation(host, device, node_id=-1, pool_transfers=parts or None)
