"""The part of SGLang's prefix-cache interface that concerns the host tier."""

import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.runtime_context import get_memory

from unified_cache.adapter import StartupError
from unified_cache.adapter.disaggregation import is_decode_server
from unified_cache.adapter.host.ranks import Ranks
from unified_cache.adapter.host.retraction import Retraction
from unified_cache.adapter.host.tier import HostHit, HostTier
from unified_cache.adapter.host.transfers import Transfers
from unified_cache.adapter.parts import Parts
from unified_cache.core.node import FULL, STATE, WINDOW
from unified_cache.core.tier import Lock, Tier

_NO_STORAGE = "unified-cache has no storage back end. Remove --radix-cache-backend to use one."


class Receipt(NamedTuple):
    lock: Lock | None

    def to_dec_params(self) -> Lock | None:
        return self.lock


@dataclass
class Component:
    """What SGLang reads of a tree component. It also hangs the host pool on it."""

    pool: int
    pool_name: Any
    full_window_pages: int = 0


class HostSurface(Retraction, Parts):
    # SGLang reads these from any cache that passes for its own.
    enable_storage = False
    storage_metrics_collector = None
    linker = None
    linker_attachment = None
    host_pool_group: Any = None
    _isend: Any = staticmethod(torch.distributed.isend)

    def _describe_components(self) -> None:
        shape, pools = self._pools.shape, self._pools
        self.sidecar_pool_specs: list[Any] = []
        self.components = {ComponentType.FULL: Component(FULL, PoolName.KV)}
        for number, length in enumerate(shape.windows):
            self.components[pools.window_types[number]] = Component(
                WINDOW + number, pools.window_host_pools[number], -(-length // shape.page)
            )
        if shape.has_state:
            self.components[ComponentType.MAMBA] = Component(STATE, PoolName.MAMBA)

    def init_hicache(self, server_args: Any, params: Any) -> None:
        """Build SGLang's host pools and transfer controller, and start using them."""
        from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (
            attach_hybrid_pool_to_unified_cache,
        )

        self._enable_metrics_flag = params.enable_metrics
        self._ranks = Ranks(params, self._isend)
        attach_hybrid_pool_to_unified_cache(
            self, params, server_args, load_cache_event=threading.Event()
        )
        self.reset()
        self.take_events()  # nobody has heard of this cache yet

    def _reset_host(self) -> None:
        controller, pools, shape = self.cache_controller, self._pools, self._pools.shape
        if controller is None:
            return
        if self._host is not None:
            self._host.transfers.wait_for_streams()
        controller.reset()
        controller.mem_pool_host.clear()
        if not get_memory().enable_hierarchical_cache:
            return  # the pools are for retracted requests, and nobody would poll a tier's copies
        names = list(pools.window_host_pools[: len(shape.windows)] if shape.needs_windows else ())
        if any(name not in self.host_pool_group.entry_map for name in names):
            raise StartupError(
                "SGLang builds no host pool for this model's sliding window, so nothing could"
                " resume from the host. Remove --enable-hierarchical-cache."
            )
        host_shape = shape if names else replace(shape, windows=())
        tier = Tier(host_shape, self._policy.rank, torch.cat)
        self._policy.attach_host(tier)
        transfers = Transfers(self, pools, self._ranks, names)
        self._host = HostTier(self._tier, tier, pools, transfers, controller.write_policy)
        if self.metrics_collector is not None:
            back = controller.write_policy == "write_back"
            reason = "host_pressure" if back else "write_through_unbacked_eviction"
            self._host.on_lost = lambda tokens: self.metrics_collector.increment_dropped_tokens(
                num_tokens=tokens, reason=reason, pool=PoolName.KV.value
            )
            self._host.on_lost(0)  # so that the series exists before its first loss

    def register_sidecar_pool(self, spec: Any, entry: Any = None) -> None:
        if entry is not None:
            self.cache_controller.register_host_pool_entry(entry)
        self.sidecar_pool_specs.append(spec)

    def release_host_resources(self) -> None:
        if self._host is not None:
            self._host.transfers.wait_for_streams()
        if self.host_pool_group is not None:
            self.host_pool_group.destroy()

    def evict_host(self, num_tokens: int, component_type: Any = ComponentType.FULL) -> int:
        if self._host is None:
            return 0
        return self._host.evict(self.components[component_type].pool, num_tokens)

    def inc_host_lock_ref(self, handle: Any) -> Receipt:
        if self._host is None or not self._host.can_load(handle):
            return Receipt(None)
        return Receipt(self._host.tier.lock(handle.node))

    def dec_host_lock_ref(self, handle: Any, params: Lock | None) -> None:
        if self._host is not None and params is not None:
            self._host.unlock(params)

    def full_load_back_tokens(self, handle: HostHit) -> int:
        """At most this many: the device may hold some of them without a resume point."""
        return handle.node.end - handle.device_hit

    def init_load_back(self, params: Any) -> tuple[int, Any]:
        """Load everything that the match promised, or nothing and keep the device's hit."""
        req, handle = params.req, params.best_match_node
        anchor, kv = req.last_node, req.kv
        if self._host is None or not self._host.can_load(handle):
            return 0, anchor
        holds = self._tier.lock(anchor), self._host.tier.lock(handle.node)
        node = working = fresh = None
        # On a decode server, the request's slot is receiving the state after the whole prompt.
        wants_state = self._pools.shape.has_state and not is_decode_server()
        if wants_state:
            fresh = None if kv.holds_mamba else self._snapshots.new_slot()
            working = kv.mamba_pool_idx.unsqueeze(0) if kv.holds_mamba else fresh
        if working is not None or not wants_state:
            node = self._host.load(handle.node, anchor, working)
        self._tier.unlock(holds[0])
        self._host.unlock(holds[1])
        self._pools.free(self._tier)
        if node is None:
            if fresh is not None:
                self._pools.free_states(fresh)
            return 0, anchor
        if working is not None:
            kv.mamba_pool_idx, kv.mamba_cow_src_index = working[0], None
            kv.mamba_needs_clear = False
        return node.end - anchor.end, node

    def ready_to_load_host_cache(self) -> int:
        return self.cache_controller.start_loading() if self._host else 0

    def flush_pending_backups(self) -> None:
        if self._host is not None:
            self.cache_controller.start_writing()

    def check_hicache_events(self) -> None:
        if self._host is not None:
            self._host.transfers.poll()

    @property
    def ongoing_write_through(self) -> dict[int, Any]:
        return self._host.transfers.writes if self._host else {}

    @property
    def ongoing_load_back(self) -> dict[int, Any]:
        return self._host.transfers.loads if self._host else {}

    def transfers_in_flight(self) -> bool:
        return bool(self.ongoing_write_through or self.ongoing_load_back)

    def wait_fenced_writes(self) -> None:
        """No write of ours leaves `ongoing_write_through` before it has ended."""

    def is_load_back_event_done(self, consumer_index: int) -> bool:
        if consumer_index < 0 or self._host is None:
            return True
        return self.cache_controller.layer_done_counter.events[consumer_index].finish_event.query()

    def has_free_load_back_slot(self) -> bool:
        controller = self.cache_controller
        return len(controller.ack_load_queue) < controller.layer_done_counter.num_counters

    # An operator can ask a running server for storage.

    def attach_storage_backend(self, *_: Any, **__: Any) -> tuple[bool, str]:
        return False, _NO_STORAGE

    detach_storage_backend = attach_storage_backend

    def clear_storage_backend(self) -> bool:
        return False
