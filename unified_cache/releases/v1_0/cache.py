"""What is particular to SGLang 1.0.1."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from sglang.srt.distributed.parallel_state import isend_outside_profiler
from sglang.srt.environ import envs
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.managers.load_snapshot import PrefetchLoadStats
from sglang.srt.mem_cache import capacity, registry
from sglang.srt.mem_cache.base_prefix_cache import EvictResult, evictable_by_sub_pool
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_TOKEN, TREE_WINDOW
from sglang.srt.mem_cache.kv_cache_builder import swa_gates_tree_prefix_match
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_exec, get_server_args, mamba_track_grid
from torch import Tensor

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.pools import Pools, is_all_window
from unified_cache.adapter.refusals import Refusal, c128_sidecar
from unified_cache.core.key import Key, Namespace
from unified_cache.core.node import FULL, STATE, WINDOW, Node
from unified_cache.core.tier import Shape

# As a flag, which may be abbreviated, or as an argument of `Engine`.
_LEVEL_OPTION = re.compile(r"(^|\s)--hybrid-cache-c|[( ]hybrid_cache_checkpoints_level=")


class StoragePools(Pools):
    def __init__(self, params: Any) -> None:
        self.storage = kv_storage_of(params.req_to_token_pool, params.token_to_kv_pool_allocator)
        slots = params.tree_slots or self.storage.tree_slots()
        names = {s: self.storage.tree_sub_pool(s.component, family=s.family) for s in slots}
        windows = [slot for slot in slots if slot.family == TREE_WINDOW]
        self._kv = next(names[slot] for slot in slots if slot.family == TREE_TOKEN)
        self._state = next((names[slot] for slot in slots if slot.family == TREE_STATE), None)
        if params.request_mamba_only:
            self._state = params.token_to_kv_pool_allocator.state.sub_pool
        if is_all_window(params.token_to_kv_pool_allocator):
            windows = []
        self.window_names = tuple(names[slot] for slot in windows)
        self.window_types = tuple(ComponentType.of(slot.component) for slot in windows)
        self.window_host_pools = tuple(slot.host_pool or PoolName.SWA for slot in windows)
        shape = Shape(
            params.page_size,
            tuple(slot.window for slot in windows),
            self._state is not None and not params.request_mamba_only,
            params.swa_gates_prefix_match,
        )
        super().__init__(params, shape)

    def needs_windows(self) -> bool:
        return swa_gates_tree_prefix_match(self.allocator, self.allocator.get_kvcache())

    def key(self, radix_key: Any) -> Key:
        # For media, SGLang may salt the key itself. Events still name the request's own salt.
        namespace = radix_key.extra_key, radix_key.cache_salt, radix_key.request_cache_salt
        return Key(radix_key.token_ids, namespace, radix_key.limit, self.bigram)

    def request_key(self, req: Any, limit: int) -> Key:
        return self.key(RadixKey.from_req(req, req.full_untruncated_fill_ids, limit=limit))

    def radix_key(self, tokens: "array[int]", namespace: Namespace) -> Any:
        return RadixKey(tokens, namespace[0], self.bigram, None, namespace[1], namespace[2])

    def cacheable_length(self, req: Any, up_to: int) -> int:
        if req.bidir_prefix_len >= 0:  # what follows attends to later tokens
            up_to = min(up_to, req.bidir_prefix_len)
        if self.all_window and (req.kv.window_evict_floor or req.kv.max_evicted_seqlen):
            up_to = min(up_to, self.window_floor(req.kv))
        return up_to

    def window_floor(self, kv: Any) -> int:
        return kv.window_dead_lo(self.shape.page)

    def protect(self, req: Any, length: int) -> None:
        req.kv.protect_prefix(length)
        req.kv.record_insert(length)

    def shares_memory(self) -> bool:
        return self.allocator.hands_out_virtual_ids

    def free_kv(self, slots: Tensor) -> None:
        if self.all_window:
            self.storage.free_token_rows(slots)
        else:
            self.storage.free_units(self._kv, slots)

    def free_window(self, window: int, partners: Tensor) -> None:
        self.storage.free_units(self.window_names[window], partners)

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        name = self.window_names[window]
        if self.shares_memory():
            # The storage's own rehoming checks its arguments on the host.
            pool = self.allocator.window_allocators[name]
            self.rebind_pages(pool.ids, source, target)
            pool.clear_inverse_history()
        else:
            self.storage.rehome_window(name, target, source)

    def window_source(self, window: int, partners: Tensor) -> Tensor:
        if self.shares_memory():
            return partners
        return self.storage.window_ids(self.window_names[window], partners)

    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        self.storage.bind_window(self.window_names[window], partners, slots)

    def window_target(self, window: int, slots: Tensor) -> Tensor:
        if self.shares_memory():
            slots = self.storage.owner_ids_of_window_rows(self.window_names[window], slots)
            self.storage.end_load_reservation(self.window_names[window])
        return slots

    def make_room_for_load(self, cache: Any, tokens: int) -> bool:
        allocator = self.allocator
        return capacity.owner_rows_ready(cache, allocator, tokens, allocator.owner_available_size)

    def state_pool(self) -> Any:
        return self.allocator.state.pool

    def take_state(self) -> Tensor | None:
        return self.storage.take_state_slots(self._state, 1)

    def free_states(self, slots: Tensor) -> None:
        self.storage.free_state_slots(self._state, slots)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        self.storage.copy_state(self._state, source, target)

    def donate_state(self, req: Any, replacement: Tensor) -> Tensor:
        return self.storage.donate_tracking_slot(self._state, req, replacement)

    def release_states(self, req: Any, keep: int | None = None) -> None:
        self.storage.release_state(self._state, req, keep=keep)

    def restart_replay(self, slots: Tensor) -> None:
        self.storage.restart_replay(self._state, slots)

    def settle_replay(self, req: Any) -> int:
        return self.storage.settle_replay(sub_pool=self._state, slot=req.kv.mamba_pool_idx)

    def states_a_path(self) -> int:
        # SGLang's default level is a cap too, but only a typed one is the operator's choice.
        typed = _LEVEL_OPTION.search(get_server_args().launch_command or "")
        mamba = get_exec().mamba
        return mamba.mamba_path_state_cap if typed else mamba.mamba_max_states_per_path or -1


class UnifiedRadixCache(Cache):
    """A prefix cache over the pools of SGLang's `CacheInitParams`."""

    has_pinned_device_slots = False
    supports_media_prefix = False
    storage_kv_events_enabled = False
    uocr_doc_reuse: Any = None
    _pools: StoragePools
    _allocating = False
    # Waiting for a profiled send after the profiler has stopped writes to freed memory.
    _isend = staticmethod(isend_outside_profiler)

    def __init__(self, params: Any) -> None:
        pools = StoragePools(params)
        self.logical_page_size = params.token_to_kv_pool_allocator.page_size
        self.request_mamba_only = params.request_mamba_only
        self._window_lengths = tuple(zip(pools.window_names, pools.shape.windows, strict=True))
        self._pool_numbers = {name: WINDOW + n for n, name in enumerate(pools.window_names)}
        self.sliding_window_size = pools.shape.windows[0] if len(pools.window_names) == 1 else None
        if pools.all_window:
            self.sliding_window_size = params.sliding_window_size
            self._pool_numbers = dict.fromkeys(pools.allocator.window_pool_names(), FULL)
        super().__init__(params, pools)

    @classmethod
    def from_context(cls, context: Any) -> Self:
        params = context.params
        allocator = params.token_to_kv_pool_allocator
        shape = registry._static_tree_shape(context, allocator)
        slots = kv_storage_of(params.req_to_token_pool, allocator, shape=shape).tree_slots()
        if context.is_hybrid_ssm and get_exec().mamba.decode_state_free_radix:
            slots = registry.keep_full_kv_only(params, slots)
        params.tree_slots = tuple(slots)
        return cls(params)

    @staticmethod
    def refusals(context: Any) -> list[Refusal]:
        host_only = envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT
        ratios = getattr(context.model_config, "compress_ratios", None) or ()
        return [
            (
                context.is_hybrid_ssm and host_only.get(),
                host_only.name,
                "it leaves no device slot for a checkpoint, and ours begin on the device",
            ),
            (
                is_cp_sharded_padded(),
                "a sharded --cp-kv-layout",
                "SGLang allows no prefix cache with it",
            ),
            c128_sidecar(
                128 in ratios and hasattr(context.params.req_to_token_pool, "req_to_c128_sidecar")
            ),
        ]

    def mamba_evictable_size(self, include_pinned: bool = True) -> int:
        return super().mamba_evictable_size()  # only an external linker pins states

    def init_hicache(self, server_args: Any, params: Any) -> None:
        if self._shape.has_state:
            # A window model's pool counts layers from its first attention layer, and a load would
            # silently skip the mamba layers before that one.
            kv_pool, states = self._pools.allocator.get_kvcache(), self._pools.allocator.state.pool
            first = min(min(info.layer_ids) for info in states.get_device_pool_infos())
            if first < kv_pool.start_layer:
                kv_pool.start_layer = first
        super().init_hicache(server_args, params)

    def supports_mamba(self) -> bool:
        return self._shape.has_state or self.request_mamba_only

    def kv_storage(self) -> Any:
        return self._pools.storage

    def get_prefetch_load_stats(self) -> Any:
        return PrefetchLoadStats()

    def path_token_lens(self, nodes: Sequence[Any]) -> list[tuple[tuple[int, int], ...]]:
        paths = []
        for node in nodes:
            path = []
            while isinstance(node, Node) and node.end:
                path.append((node.id, node.end - node.start))
                node = node.parent
            paths.append(tuple(reversed(path)))
        return paths

    def free_kv_row(self, kv: Any, ranges: list[tuple[int, int]], **options: Any) -> None:
        if self._pools.give_up_row(self._tier, kv, ranges):
            return
        if len(self._shape.windows) > 1:
            self._pools.storage.free_row(kv, ranges)
        elif any(start < end for start, end in ranges):
            super().free_kv_row(kv, ranges, **options)

    @contextmanager
    def defer_device_frees(self, sink: list[Any]) -> Iterator[list[Any]]:
        """A transfer to the decode worker may still be reading the request's duplicates."""
        before, self._pools.deferred = self._pools.deferred, sink
        try:
            yield sink
        finally:
            self._pools.deferred = before

    def apply_deferred_frees(self, sink: list[Any]) -> None:
        for free in sink:
            free()

    def _window_host_hits(self, tokens: list[int]) -> dict[str, Any]:
        return {
            "window_host_hit_lengths": dict(zip(self._pools.window_names, tokens, strict=False))
        }

    # Unlimited-OCR keeps a document's last row outside the tree, as a streaming session does.

    def enable_uocr_doc_reuse(self, documents: Any) -> None:
        self.uocr_doc_reuse = self.session.uocr_doc_reuse = documents

    def match_prefix(self, params: Any) -> Any:
        held = self.uocr_doc_reuse and self.uocr_doc_reuse.try_match_prefix(params)
        return held or super().match_prefix(params)

    def prefix_device_indices(self, req: Any) -> Tensor:
        held = self.uocr_doc_reuse and self.uocr_doc_reuse.prefix_device_indices(req)
        return super().prefix_device_indices(req) if held is None else held

    def claim_kv_row(self, req: Any) -> bool:
        if self.uocr_doc_reuse is not None and req.session is None:
            return super().claim_kv_row(req) or self.uocr_doc_reuse.on_cache_finished_req(req)
        return super().claim_kv_row(req)

    def retained_window_tokens(self) -> int:
        return self.uocr_doc_reuse.held_tokens() if self.uocr_doc_reuse else 0

    def retained_window_req_count(self) -> int:
        return len(self.uocr_doc_reuse.held_slots()) if self.uocr_doc_reuse else 0

    # Windows

    def window_slots(self) -> tuple[Any, ...]:
        return self._pools.window_types

    def window_slot_of(self, sub_pool: str) -> Any:
        return dict(zip(self._pools.window_names, self.window_slots(), strict=True))[sub_pool]

    def window_sub_pool_of_slot(self, slot: Any) -> str:
        return dict(zip(self.window_slots(), self._pools.window_names, strict=True))[slot]

    def window_sub_pools(self) -> tuple[tuple[str, int], ...]:
        return self._window_lengths

    def window_lengths(self) -> tuple[tuple[str, int], ...]:
        return super().window_lengths() if self._pools.all_window else self._window_lengths

    def window_retain_size(self, sub_pool: str) -> int:
        return dict(self.window_lengths())[sub_pool]

    def window_retention(self, req: Any) -> tuple[tuple[str, int, int | None], ...]:
        # The scheduler frees windows itself, so this is our only sign that it does.
        self._checkpoints.unlock_passed_window(req)
        return tuple(
            (name, window, self.swa_retain_floor(req, window=window))
            for name, window in self.window_lengths()
        )

    def window_checkpoint_interval(self) -> int:
        return mamba_track_grid(self.page_size) if self._shape.has_state else 0

    def window_reprefill_tail_tokens(self, req: Any = None) -> int:
        return self._reprefill_tail(req)

    def window_evictable_size(self, sub_pool: str) -> int:
        pool = self._pool_numbers.get(sub_pool)
        return 0 if pool is None else self._tier.evictable(pool)

    def window_protected_size(self, sub_pool: str) -> int:
        pool = self._pool_numbers.get(sub_pool)
        return 0 if pool is None else self._tier.components[pool].locked

    # Eviction

    def evict(self, params: Any) -> Any:
        return self.evict_until(params)

    def evict_until(self, params: Any, satisfied: Callable[[], bool] | None = None) -> Any:
        windows = [(self._pool_numbers[name], n) for name, n in params.window_num_tokens.items()]
        amounts = [(FULL, params.num_tokens), *windows, (STATE, params.mamba_num)]
        return self._result(self._evict(amounts, satisfied, self._allocating))

    def evict_pool_shortfalls(self, demand: Any) -> Any:
        if demand.state_slots:  # the base class takes this one for a shortfall already
            free = self.token_to_kv_pool_allocator.state_slots.schedulable_available_size()
            short = max(demand.state_slots - free, 0)
            demand = KVDemand(demand.full_tokens, demand.window_tokens, short, demand.request_rows)
        self._allocating = True  # the base class calls `evict`, and passes no sign of why
        try:
            return super().evict_pool_shortfalls(demand)
        finally:
            self._allocating = False

    def reclaim_jointly(self, demand: Any, *, windows_first: bool = False) -> Any:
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
            if name in numbers and not allocator.units_fit({name: n})
        ]
        windows = list(self._pool_numbers.values())
        order = [*windows, STATE, FULL] if windows_first else [*short, FULL, STATE, *windows]
        everything = [(pool, self._tier.evictable(pool)) for pool in dict.fromkeys(order)]
        return self._result(self._evict(everything, fits))

    def reclaim(self, units: dict[str, int]) -> bool:
        allocator = self.token_to_kv_pool_allocator
        owner, windows, state = allocator.sub_pool_roles()
        tokens = {name: units.get(name, 0) * allocator.page_size for name in (owner, *windows)}
        rows = max((units.get(name, 0) for name in allocator.request_allocators), default=0)
        self.reclaim_jointly(KVDemand(tokens.pop(owner), tokens, units.get(state, 0), rows))
        return allocator.units_fit({name: n for name, n in units.items() if n > 0})

    def _evict_a_state(self) -> None:
        self.evict_for_alloc(KVDemand(state_slots=1))

    def _result(self, freed: list[int]) -> Any:
        windows = {name: freed[pool] for name, pool in self._pool_numbers.items()}
        return EvictResult(freed[FULL], freed[STATE], windows)
