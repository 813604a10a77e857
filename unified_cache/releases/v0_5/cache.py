"""What is particular to SGLang 0.5.23."""

from array import array
from collections.abc import Callable
from math import inf
from types import SimpleNamespace
from typing import Any, Self

import torch
from sglang.srt.mem_cache.allocator.unified_hybrid_swa import UnifiedSWAAllocatorBase
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, EvictResult
from sglang.srt.mem_cache.common import free_swa_out_of_window_slots
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.disaggregation import receives_whole_windows
from unified_cache.adapter.pools import Pools, is_all_window, own_copy
from unified_cache.adapter.refusals import Refusal, c128_sidecar
from unified_cache.core.key import Key, Namespace
from unified_cache.core.node import FULL, STATE, WINDOW
from unified_cache.core.tier import Shape


class AllocatorPools(Pools):
    window_names = window_types = (ComponentType.SWA,)
    window_host_pools = (PoolName.SWA,)

    def __init__(self, params: Any, shape: Shape) -> None:
        super().__init__(params, shape)
        self._model_needs_windows = params.swa_gates_prefix_match

    def needs_windows(self) -> bool:
        return self._model_needs_windows and not receives_whole_windows(self.allocator)

    def key(self, radix_key: Any) -> Key:
        namespace = radix_key.extra_key, radix_key.cache_salt
        return Key(radix_key.token_ids, namespace, radix_key.limit, self.bigram)

    def request_key(self, req: Any, limit: int) -> Key:
        namespace = req.extra_key, req.cache_salt or None
        return Key(req.full_untruncated_fill_ids, namespace, limit, self.bigram)

    def radix_key(self, tokens: "array[int]", namespace: Namespace) -> Any:
        return RadixKey(tokens, namespace[0], self.bigram, None, namespace[1])

    def cacheable_length(self, req: Any, up_to: int) -> int:
        if self.all_window and (req.kv.swa_evict_floor or req.kv.max_evicted_seqlen):
            return min(up_to, self.window_floor(req.kv))
        return up_to

    def window_floor(self, kv: Any) -> int:
        return kv.swa_dead_lo(self.shape.page)

    def sent(self, req: Any) -> range:
        return range(req.disagg_decode_prefix_len, req.start_send_idx)

    def protect(self, req: Any, length: int) -> None:
        req.kv.cache_protected_len = req.kv.cache_inserted_len = length

    def shares_memory(self) -> bool:
        return isinstance(self.allocator, UnifiedSWAAllocatorBase)

    def free_kv(self, slots: Tensor) -> None:
        allocator = self.allocator.full_attn_allocator if self.shape.windows else self.allocator
        allocator.free_segment(slots, start_pos=0)

    def free_window(self, window: int, partners: Tensor) -> None:
        self.allocator.free_swa_segment(partners, start_pos=0)

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        allocator = self.allocator
        if self.shares_memory():
            self.rebind_pages(allocator.swa_attn_allocator, source, target)
            allocator.swa_attn_allocator.clear_inverse_history()
        else:
            slots = self.window_source(window, source)
            allocator.clear_full_to_swa_mapping(source)
            allocator.set_full_to_swa_mapping(target, slots)

    def window_source(self, window: int, partners: Tensor) -> Tensor:
        return self.allocator.translate_swa_indices_for_transfer(partners).to(torch.int64)

    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        self.allocator.set_full_to_swa_mapping(partners, slots)

    def make_room_for_load(self, cache: Any, tokens: int) -> bool:
        allocator = self.allocator
        free = allocator.full_available_size if self.shape.windows else allocator.available_size
        if free() < tokens:
            cache.evict_for_alloc(EvictParams(num_tokens=tokens - free()))
        return free() >= tokens

    def states_a_path(self) -> int:
        return get_exec().mamba.mamba_max_states_per_path

    def donate_state(self, req: Any, replacement: Tensor) -> Tensor:
        return self.rows.donate_mamba_ping_pong_slot(req, replacement)

    def state_pool(self) -> Any:
        return self.rows.mamba_pool

    def take_state(self) -> Tensor | None:
        return self.rows.mamba_allocator.alloc(1)

    def free_states(self, slots: Tensor) -> None:
        self.rows.mamba_allocator.free(slots)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        translate = self.rows.translate_mamba_indices
        self.rows.mamba_pool.copy_from(translate(source), translate(target))

    def release_states(self, req: Any, keep: int | None = None) -> None:
        self.rows.free_mamba_cache(req, mamba_ping_pong_track_buffer_to_keep=keep)

    def restart_replay(self, slots: Tensor) -> None:
        pending = self.rows.mamba_pool.replayssm_write_pos
        if pending is not None:
            pending.index_fill_(0, self.rows.translate_mamba_indices(slots), 0)

    def settle_replay(self, req: Any) -> int:
        pending = self.rows.mamba_pool.replayssm_write_pos
        if pending is None:
            return 0
        slot = self.rows.translate_mamba_indices(req.kv.mamba_pool_idx)
        steps = int(pending[slot])
        pending[slot] = 0
        return steps


class UnifiedRadixCache(Cache):
    """A prefix cache over the pools of SGLang's `CacheInitParams`."""

    def __init__(self, params: Any) -> None:
        if params.tree_components is None:
            has_window = params.sliding_window_size is not None
            has_state = isinstance(params.req_to_token_pool, HybridReqToTokenPool)
        else:
            has_window = ComponentType.SWA in params.tree_components
            has_state = ComponentType.MAMBA in params.tree_components
        self.sliding_window_size = params.swa_retain_window if has_window else None
        self.draft_swa_window = params.draft_swa_window
        has_window = has_window and not is_all_window(params.token_to_kv_pool_allocator)
        windows = (params.swa_retain_window,) if has_window else ()
        received = receives_whole_windows(params.token_to_kv_pool_allocator)
        needs_windows = params.swa_gates_prefix_match and not received
        shape = Shape(params.page_size, windows, has_state, needs_windows)
        super().__init__(params, AllocatorPools(params, shape))
        self._window_pool = WINDOW if windows else FULL if self._pools.all_window else None
        self._one_state_in = params.chunked_prefill_size or inf
        self.tree_core.build_hicache_transfers = self._describe_load

    @classmethod
    def from_context(cls, context: Any) -> Self:
        context.params.tree_components = (
            ComponentType.FULL,
            *[ComponentType.SWA] * context.is_hybrid_swa,
            *[ComponentType.MAMBA] * context.is_hybrid_ssm,
        )
        return cls(context.params)

    @staticmethod
    def refusals(context: Any) -> list[Refusal]:
        return [c128_sidecar(hasattr(context.params.req_to_token_pool, "req_to_c128_sidecar"))]

    def _describe_load(self, _: Any, handle: Any, __: Any) -> list[Any]:
        """The scheduler asks this only for the length of a load's FULL part."""
        return [SimpleNamespace(host_indices=range(self.full_load_back_tokens(handle)))]

    def _window_host_hits(self, tokens: list[int]) -> dict[str, Any]:
        return {"swa_host_hit_length": sum(tokens)}

    def swa_reprefill_tail_tokens(self, req: Any = None) -> int:
        return self._reprefill_tail(req)

    def free_kv_row(self, kv: Any, ranges: list[tuple[int, int]]) -> None:
        """What a checkpoint leaves is one short range with all its slots, which needs no plan."""
        if self._pools.give_up_row(self._tier, kv, ranges):
            return
        if len(ranges) != 1 or kv.get_evicted_seqlen(ComponentType.SWA) > ranges[0][0]:
            super().free_kv_row(kv, ranges)
        elif (start := ranges[0][0]) < (end := ranges[0][1]):
            slots = self.req_to_token_pool.req_to_token[kv.req_pool_idx, start:end]
            self.token_to_kv_pool_allocator.free_segment(slots, start_pos=start)

    def evict_sliding_windows(self, req: Any, pre_len: int, *, eviction_interval: int = 1) -> None:
        waits = self._tier.windows and self._tier.windows[0].freed.slack
        free_swa_out_of_window_slots(
            req,
            pre_len,
            sliding_window_size=self.swa_retain_window,
            page_size=self.page_size,
            req_to_token_pool=self.req_to_token_pool,
            token_to_kv_pool_allocator=self.token_to_kv_pool_allocator,
            retain_floor=self.swa_retain_floor(req),
            free_segment=self._give_up_window if waits else None,
            eviction_interval=eviction_interval,
        )
        self._checkpoints.unlock_passed_window(req)

    def _give_up_window(self, partners: Tensor, **_: Any) -> None:
        self._tier.windows[0].freed.add(own_copy(partners), partners.numel())
        self._pools.free(self._tier, only_due=True)

    def swa_evictable_size(self) -> int:
        return 0 if self._window_pool is None else self._tier.evictable(self._window_pool)

    def swa_protected_size(self) -> int:
        return 0 if self._window_pool is None else self._tier.components[self._window_pool].locked

    def evict(self, params: Any) -> Any:
        return self._evict_params(params)

    def evict_for_alloc(
        self, params: Any, *, allocation_reclaim_satisfied: Callable[[], bool] | None = None
    ) -> Any:
        if allocation_reclaim_satisfied is not None:
            return self._evict_params(params, allocation_reclaim_satisfied)
        donor = params.mamba_num and self.token_to_kv_pool_allocator.mamba_full_cache_donor()
        if not donor:
            return self._evict_params(params, allocating=True)

        # In shared memory a state needs a free id and free bytes, and FULL KV can give the bytes.
        states = self.req_to_token_pool.mamba_allocator
        target = states.schedulable_available_size() + params.mamba_num

        def has_room() -> bool:
            donor.prepare_mamba_allocation(target)
            return states.schedulable_available_size() >= target

        ids = max(target - states.available_size(), 0)
        result = self._evict_params(EvictParams(params.num_tokens, params.swa_num_tokens, ids))
        freed = self._evict([(p, self._tier.evictable(p)) for p in (FULL, STATE)], has_room)
        result.num_tokens_evicted += freed[FULL]
        result.swa_num_tokens_evicted += sum(freed[WINDOW:])
        result.mamba_num_evicted += freed[STATE]
        return result

    def _evict_params(
        self, params: Any, satisfied: Callable[[], bool] | None = None, allocating: bool = False
    ) -> Any:
        # FULL first: the resume points that go with it relieve the other pools too.
        amounts = [(FULL, params.num_tokens), (STATE, params.mamba_num)]
        if self._window_pool is not None:
            amounts.insert(1, (self._window_pool, params.swa_num_tokens))
        freed = self._evict(amounts, satisfied, allocating)
        return EvictResult(freed[FULL], sum(freed[WINDOW:]), freed[STATE])

    def _evict_a_state(self) -> None:
        self.evict_for_alloc(EvictParams(mamba_num=1))
