"""What is particular to SGLang 0.5.23."""

from collections.abc import Callable
from typing import Any, Self

import torch
from sglang.srt.mem_cache.allocator.unified_hybrid_swa import UnifiedSWAAllocatorBase
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, EvictResult
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from torch import Tensor

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.pools import Pools
from unified_cache.core.node import FULL, STATE, WINDOW
from unified_cache.core.tier import Shape


class AllocatorPools(Pools):
    window_names = (ComponentType.SWA,)

    def window_floor(self, req: Any) -> int:
        return req.kv.swa_dead_lo(self.shape.page)

    def protect(self, req: Any, length: int) -> None:
        req.kv.cache_protected_len = req.kv.cache_inserted_len = length

    def free_kv(self, slots: Tensor) -> None:
        allocator = self.allocator.full_attn_allocator if self.shape.windows else self.allocator
        allocator.free_segment(slots, start_pos=0)

    def free_window(self, window: int, partners: Tensor) -> None:
        self.allocator.free_swa_segment(partners, start_pos=0)

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        allocator = self.allocator
        if isinstance(allocator, UnifiedSWAAllocatorBase):
            pool, page = allocator.swa_attn_allocator, self.shape.page
            pages = source[::page] // page
            pool.bind(target[::page] // page, pool.virtual_to_physical[pages])
            pool.virtual_to_physical.index_fill_(0, pages, -1)
            pool.clear_inverse_history()
        else:
            slots = allocator.translate_swa_indices_for_transfer(source).to(torch.int64)
            allocator.clear_full_to_swa_mapping(source)
            allocator.set_full_to_swa_mapping(target, slots)

    def take_state(self) -> Tensor | None:
        return self.rows.mamba_allocator.alloc(1)

    def free_states(self, slots: Tensor) -> None:
        self.rows.mamba_allocator.free(slots)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        translate = self.rows.translate_mamba_indices
        self.rows.mamba_pool.copy_from(translate(source), translate(target))

    def release_states(self, req: Any, keep: int | None = None) -> None:
        self.rows.free_mamba_cache(req, mamba_ping_pong_track_buffer_to_keep=keep)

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
        windows = (self.sliding_window_size,) if has_window else ()
        shape = Shape(params.page_size, windows, has_state, params.swa_gates_prefix_match)
        super().__init__(params, AllocatorPools(params, shape))

    @classmethod
    def from_context(cls, context: Any) -> Self:
        context.params.tree_components = (
            ComponentType.FULL,
            *[ComponentType.SWA] * context.is_hybrid_swa,
            *[ComponentType.MAMBA] * context.is_hybrid_ssm,
        )
        return cls(context.params)

    def evict(self, params: Any) -> Any:
        return self.evict_for_alloc(params)

    def evict_for_alloc(
        self, params: Any, *, allocation_reclaim_satisfied: Callable[[], bool] | None = None
    ) -> Any:
        # FULL first: the resume points that go with it relieve the other pools too.
        amounts = [(FULL, params.num_tokens), (STATE, params.mamba_num)]
        if self._shape.windows:
            amounts.insert(1, (WINDOW, params.swa_num_tokens))
        freed = self._evict(amounts, allocation_reclaim_satisfied)
        return EvictResult(freed[FULL], sum(freed[WINDOW:]), freed[STATE])

    def _evict_a_state(self) -> None:
        self.evict_for_alloc(EvictParams(mamba_num=1))

    def swa_evictable_size(self) -> int:
        return self._tier.evictable(WINDOW) if self._shape.windows else 0

    def swa_protected_size(self) -> int:
        return self._tier.windows[0].locked if self._shape.windows else 0
