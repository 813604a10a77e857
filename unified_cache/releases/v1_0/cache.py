"""The calls that only SGLang 1.0.1 makes to a prefix cache."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch
from sglang.srt.distributed.parallel_state import isend_outside_profiler
from sglang.srt.environ import envs
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.managers.load_snapshot import PrefetchLoadStats
from sglang.srt.mem_cache import capacity, registry
from sglang.srt.mem_cache.base_prefix_cache import (
    EvictParams,
    EvictResult,
    MatchPrefixParams,
    evictable_by_sub_pool,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.storage import KVStorage
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_disagg, get_exec, mamba_track_grid
from sglang.srt.server_args import ServerArgs

from unified_cache.cache.api import Cache, then_free
from unified_cache.cache.setup import Traits
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine.model import Model
from unified_cache.engine.request import Req
from unified_cache.releases.v1_0.pools import StoragePools
from unified_cache.startup.refusals import Refusal, c128_sidecar


class UnifiedRadixCache(Cache):
    """A prefix cache over the pools of SGLang's `CacheInitParams`."""

    hooks_all_tokenizers = True
    has_pinned_device_slots = False
    supports_media_prefix = False
    storage_kv_events_enabled = False
    pools: StoragePools

    def __init__(self, params: CacheInitParams) -> None:
        pools = StoragePools(params)
        self.logical_page_size = params.token_to_kv_pool_allocator.page_size
        self._copies_states = pools.has_state and not params.enable_mamba_extra_buffer
        self.request_mamba_only = params.request_mamba_only
        self._window_lengths = tuple(zip(pools.window_names, pools.windows, strict=True))
        self._pool_numbers = {name: WINDOW + n for n, name in enumerate(pools.window_names)}
        self.sliding_window_size = pools.windows[0] if len(pools.window_names) == 1 else None
        if pools.all_window:
            self.sliding_window_size = params.sliding_window_size
            self._pool_numbers = dict.fromkeys(pools.allocator.window_pool_names(), FULL)
        traits = Traits(
            one_state_within=0,  # the scheduler splits the prefill, and takes both
            sessions_resume_from_checkpoints=True,
            compacts_slowly=False,
            batch_share=64,
            streams_to_fence=self._streams_to_fence,
            pipeline_lag=params.pp_size + params.pp_async_batch_depth,
            # Waiting for a profiled send after the profiler has stopped writes to freed memory.
            isend=isend_outside_profiler,
        )
        super().__init__(params, pools, traits)

    def _streams_to_fence(self) -> list[torch.Stream]:
        controller = self.cache_controller
        forward = controller.write_fence_stream
        # A load waits for that stream too, so it cannot read a host slot too soon either.
        if forward is None or controller.load_fence_stream is not forward:
            return []
        writes_here = self._copies_states or self.pools.allocator.frees_act_at_once
        if controller.forward_on_fence_stream and not writes_here:
            return [forward]
        return [forward, torch.get_device_module(self.pools.no_slots.device).current_stream()]

    @classmethod
    def from_context(cls, context: registry.TreeCacheBuildContext) -> Self:
        params = context.params
        allocator = params.token_to_kv_pool_allocator
        shape = registry._static_tree_shape(context, allocator)
        slots = kv_storage_of(params.req_to_token_pool, allocator, shape=shape).tree_slots()
        if context.is_hybrid_ssm and get_exec().mamba.decode_state_free_radix:
            slots = registry.keep_full_kv_only(params, slots)
        params.tree_slots = tuple(slots)
        return cls(params)

    @staticmethod
    def refusals(model: Model) -> list[Refusal]:
        host_only = envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT
        stateless = model.has_state and get_exec().mamba.decode_state_free_radix
        return [
            (
                model.has_state and host_only.get(),
                host_only.name,
                "it leaves no device slot for a checkpoint, and ours begin on the device",
            ),
            (
                stateless and get_disagg().enable_pd_role_switch,
                "--enable-pd-role-switch with SGLANG_DECODE_STATE_FREE_RADIX",
                "with that variable, which some models set, the tree has no states for a prefill",
            ),
            (
                is_cp_sharded_padded(),
                "a sharded --cp-kv-layout",
                "SGLang allows no prefix cache with it",
            ),
            c128_sidecar(128 in model.compress_ratios and model.has_c128_table),
        ]

    def init_hicache(self, server_args: ServerArgs, params: CacheInitParams) -> None:
        if self.pools.has_state:
            # A window model's pool counts layers from its first attention layer, and a load would
            # silently skip the mamba layers before that one.
            kv_pool, states = self.pools.allocator.get_kvcache(), self.pools.allocator.state.pool
            first = min(min(info.layer_ids) for info in states.get_device_pool_infos())
            if first < kv_pool.start_layer:
                kv_pool.start_layer = first
        super().init_hicache(server_args, params)

    def supports_mamba(self) -> bool:
        return self.pools.has_state or self.request_mamba_only

    def kv_storage(self) -> KVStorage:
        return self.pools.storage

    def get_prefetch_load_stats(self) -> PrefetchLoadStats:
        return PrefetchLoadStats()

    def storage_kv_hint_sources(self) -> list[dict[str, object]]:
        """Only back ends that this cache refuses have any."""
        return []

    def path_token_lens(self, nodes: Sequence[object]) -> list[tuple[tuple[int, int], ...]]:
        paths = []
        for node in nodes:
            path = []
            while isinstance(node, Node) and node.end:
                path.append((node.id, node.end - node.start))
                node = node.parent
            paths.append(tuple(reversed(path)))
        return paths

    def gets_state_slot_later(self, params: MatchPrefixParams) -> bool:
        return params.defer_cow_slot

    def window_host_hits(self, tokens: list[int]) -> dict[str, object]:
        return {"window_host_hit_lengths": dict(zip(self.pools.window_names, tokens, strict=False))}

    # Disaggregation

    def defer_device_frees(self, sink: list[object]) -> AbstractContextManager[None]:
        """The sink stays empty: what a transfer may read is held until its request's release."""
        return self.contents.reclaimer.keeping_duplicates()

    def apply_deferred_frees(self, sink: list[object]) -> None:
        """SGLang releases the request next."""

    @property
    def nonblocking_retraction_backup(self) -> bool:
        """SGLang sets it where a backup need not be waited for, then logs what it reads."""
        return False

    @nonblocking_retraction_backup.setter
    def nonblocking_retraction_backup(self, allowed: bool) -> None:
        """Waiting is right either way."""

    def start_restore_kv_cache(
        self, req: Req, backup: RetractionBackup, *, copy_stream: torch.Stream | None = None
    ) -> None:
        """The request gets no event to wait for, as it is whole on return."""
        if copy_stream is not None:  # a forward pass there may still write the reused slots
            self.cache_controller.l2_transfer_engine.host_to_device_stream.wait_stream(copy_stream)
        self.retraction.restore(req, backup)

    def finish_restore_kv_cache(self, req: Req) -> None:
        """Nothing is left to wait for."""

    # Windows

    def window_slots(self) -> tuple[ComponentType, ...]:
        return self.pools.window_types

    def window_slot_of(self, sub_pool: str) -> ComponentType:
        return dict(zip(self.pools.window_names, self.window_slots(), strict=True))[sub_pool]

    def window_sub_pool_of_slot(self, slot: ComponentType) -> str:
        return dict(zip(self.window_slots(), self.pools.window_names, strict=True))[slot]

    def window_sub_pools(self) -> tuple[tuple[str, int], ...]:
        return self._window_lengths

    def window_lengths(self) -> tuple[tuple[str, int], ...]:
        return super().window_lengths() if self.pools.all_window else self._window_lengths

    def window_retain_size(self, sub_pool: str) -> int:
        return dict(self.window_lengths())[sub_pool]

    @then_free
    def window_retention(self, req: Req) -> tuple[tuple[str, int, int | None], ...]:
        # The scheduler frees windows itself, so this is our only sign that it does.
        windows = self.contents.windows
        windows.unpin_passed(req)
        return tuple(
            (name, window, self.swa_retain_floor(req, window=window))
            for number, (name, window) in enumerate(self.window_lengths())
            if not windows.slide_pin(req, number)
        )

    def window_checkpoint_interval(self) -> int:
        return mamba_track_grid(self.page_size) if self.pools.has_state else 0

    def window_reprefill_tail_tokens(self, req: Req | None = None) -> int:
        return self.contents.windows.reprefill_tail(req)

    def window_evictable_size(self, sub_pool: str) -> int:
        pool = self._pool_numbers.get(sub_pool)
        return 0 if pool is None else self.contents.accounts.evictable(pool)

    def window_protected_size(self, sub_pool: str) -> int:
        pool = self._pool_numbers.get(sub_pool)
        return 0 if pool is None else self.contents.accounts.protected(pool)

    # Eviction

    def evict(self, params: EvictParams) -> EvictResult:
        return self.evict_until(params)

    def evict_until(
        self, params: EvictParams, satisfied: Callable[[], bool] | None = None
    ) -> EvictResult:
        windows = [(self._pool_numbers[name], n) for name, n in params.window_num_tokens.items()]
        amounts = [(FULL, params.num_tokens), *windows, (STATE, params.mamba_num)]
        return self._result(self.contents.evictor.evict(amounts, satisfied))

    def evict_pool_shortfalls(self, demand: KVDemand) -> EvictResult:
        allocator = self.token_to_kv_pool_allocator
        short = {FULL: demand.full_tokens and demand.full_tokens - allocator.owner_available_size()}
        for name, tokens in demand.window_tokens.items():
            if tokens > 0:  # of a window that the tree keeps as FULL, too
                pool = self._pool_numbers.get(name, FULL)
                short[pool] = max(short.get(pool, 0), tokens - self.window_available_size(name))
        if demand.state_slots:
            short[STATE] = demand.state_slots - allocator.state_slots.schedulable_available_size()
        amounts = [(pool, slots) for pool, slots in short.items() if slots > 0]
        if not amounts:
            return EvictResult()
        return self._result(self.contents.evictor.evict(amounts, allocating=True))

    def reclaim_jointly(self, demand: KVDemand, *, windows_first: bool = False) -> EvictResult:
        allocator = self.token_to_kv_pool_allocator
        demand = demand.completed(allocator.window_pool_names())
        units = {name: n for name, n in allocator.page_demands(demand).items() if n > 0}

        def fits() -> bool:
            return allocator.fits_after_frees(units)

        # Evict nothing for a demand that would not fit even then.
        if fits() or not allocator.admits(demand, evictable=evictable_by_sub_pool(self)):
            return EvictResult()
        owner, _, state = allocator.sub_pool_roles()
        numbers = {owner: FULL, state: STATE, **self._pool_numbers}
        short = [
            numbers[name]
            for name, n in units.items()
            if name in numbers and (len(units) == 1 or not allocator.units_fit({name: n}))
        ]
        windows = list(self._pool_numbers.values())
        order = [*windows, STATE, FULL] if windows_first else [*short, FULL, STATE, *windows]
        everything = [
            (pool, self.contents.accounts.evictable(pool)) for pool in dict.fromkeys(order)
        ]
        return self._result(self.contents.evictor.evict(everything, fits))

    def reclaim(self, units: dict[str, int]) -> bool:
        allocator = self.token_to_kv_pool_allocator
        owner, windows, state = allocator.sub_pool_roles()
        tokens = {name: units.get(name, 0) * allocator.page_size for name in (owner, *windows)}
        rows = max((units.get(name, 0) for name in allocator.request_allocators), default=0)
        self.reclaim_jointly(KVDemand(tokens.pop(owner), tokens, units.get(state, 0), rows))
        return allocator.units_fit({name: n for name, n in units.items() if n > 0})

    def make_room_for_state(self) -> None:
        self.evict_for_alloc(KVDemand(state_slots=1))

    def make_room_for_load(self, tokens: int) -> bool:
        allocator = self.token_to_kv_pool_allocator
        return capacity.owner_rows_ready(self, allocator, tokens, allocator.owner_available_size)

    def _result(self, freed: list[int]) -> EvictResult:
        windows = {name: freed[pool] for name, pool in self._pool_numbers.items()}
        return EvictResult(freed[FULL], freed[STATE], windows)
