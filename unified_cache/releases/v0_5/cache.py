"""The calls that only SGLang 0.5.23 makes to a prefix cache."""

from collections.abc import Callable
from math import inf
from operator import add
from types import SimpleNamespace
from typing import Self

from sglang.srt.environ import envs
from sglang.srt.mem_cache.base_prefix_cache import (
    EvictParams,
    EvictResult,
    MatchPrefixParams,
    MatchResult,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import free_swa_out_of_window_slots
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.mem_cache.registry import TreeCacheBuildContext
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_memory, get_parallel
from torch import Tensor, distributed

from unified_cache.cache.api import Cache, then_free
from unified_cache.cache.setup import Traits
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine import hooks
from unified_cache.engine.hooks import has_host_pools
from unified_cache.engine.model import Model
from unified_cache.engine.request import Req
from unified_cache.host.tier import HostHit
from unified_cache.releases.v0_5.pools import AllocatorPools
from unified_cache.releases.v0_5.shared_memory import SharedAdmission
from unified_cache.startup.refusals import Refusal, c128_sidecar

_SHARED_MEMORY_HOOKS = (
    "admission to shared memory",
    "compaction of shared memory",
    "copies from shared memory",
)
_FAST_PAGE = 16
# Freed states may take this share of shared memory, or so many slots, before KV gets their bytes.
_HOLES_SHARE, _MOST_HOLES = 64, 32


class UnifiedRadixCache(Cache):
    """A prefix cache over the pools of SGLang's `CacheInitParams`."""

    hooks_all_tokenizers = False

    def __init__(self, params: CacheInitParams) -> None:
        if params.tree_components is None:
            has_window = params.sliding_window_size is not None
            has_state = isinstance(params.req_to_token_pool, HybridReqToTokenPool)
        else:
            has_window = ComponentType.SWA in params.tree_components
            has_state = ComponentType.MAMBA in params.tree_components
        self.sliding_window_size = params.swa_retain_window if has_window else None
        self.draft_swa_window = params.draft_swa_window
        pools = AllocatorPools(params, has_window, has_state)
        self._window_pool = WINDOW if pools.windows else FULL if pools.all_window else None
        traits = Traits(
            one_state_within=params.chunked_prefill_size or inf,
            sessions_resume_from_checkpoints=False,
            compacts_slowly=has_state and not has_window and pools.page < _FAST_PAGE,
            batch_share=128,
            streams_to_fence=list,
            pipeline_lag=params.pp_size,
            isend=distributed.isend,
        )
        super().__init__(params, pools, traits)
        self._shared_admission = SharedAdmission(self, params.chunked_prefill_size)
        self._shares_with_states = bool(has_state and pools.allocator.mamba_full_cache_donor())
        self._shares_three_ways = self._shares_with_states and has_window
        self._spares_state_holes = self._shares_with_states and traits.compacts_slowly
        self.tree_core.build_hicache_transfers = self._describe_load
        # A server has installed these already, but a replay runs SGLang's admission without one.
        hooks.install(hooks.TABLE[job] for job in _SHARED_MEMORY_HOOKS)

    @classmethod
    def from_context(cls, context: TreeCacheBuildContext) -> Self:
        context.params.tree_components = (
            ComponentType.FULL,
            *[ComponentType.SWA] * context.is_hybrid_swa,
            *[ComponentType.MAMBA] * context.is_hybrid_ssm,
        )
        return cls(context.params)

    @staticmethod
    def refusals(model: Model) -> list[Refusal]:
        return [
            c128_sidecar(model.has_c128_table),
            (
                has_host_pools() and envs.SGLANG_USE_HND_KVCACHE.get(),
                "SGLANG_USE_HND_KVCACHE with host pools",
                "this SGLang copies their rows as if they were in its usual order",
            ),
            (
                get_memory().enable_unified_memory and get_parallel().pp_size > 1,
                "--enable-unified-memory with --pp-size",
                "this SGLang's stages neither find their layers in it nor agree on what fits",
            ),
        ]

    # Match

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        match = super().match_prefix(params)
        for_admission = self._shares_three_ways and params.cow_mamba
        if for_admission and self._shared_admission.make_room_to_start(params.req, match):
            return super().match_prefix(params)  # the host's hit may have gone
        return match

    def gets_state_slot_later(self, params: MatchPrefixParams) -> bool:
        return False

    def window_host_hits(self, tokens: list[int]) -> dict[str, object]:
        return {"swa_host_hit_length": sum(tokens)}

    def _describe_load(self, _: object, handle: HostHit, __: object) -> list[SimpleNamespace]:
        """The scheduler asks this only for the length of a load's FULL part."""
        return [SimpleNamespace(host_indices=range(self.full_load_back_tokens(handle)))]

    # Store

    def checkpoint(self, req: Req, *, up_to: int, **_: object) -> None:
        super().checkpoint(req, up_to=up_to)
        if self._shares_three_ways and not req.finished():
            self._shared_admission.make_room_to_continue(req)

    # Windows

    def swa_reprefill_tail_tokens(self, req: Req | None = None) -> int:
        return self.contents.windows.reprefill_tail(req)

    @then_free
    def evict_sliding_windows(self, req: Req, pre_len: int, *, eviction_interval: int = 1) -> None:
        if self.contents.windows.slide_pin(req, 0):
            return
        free_swa_out_of_window_slots(
            req,
            pre_len,
            sliding_window_size=self.swa_retain_window,
            page_size=self.page_size,
            req_to_token_pool=self.req_to_token_pool,
            token_to_kv_pool_allocator=self.token_to_kv_pool_allocator,
            retain_floor=self.swa_retain_floor(req),
            free_segment=self._give_up_window if self.pools.windows else None,
            eviction_interval=eviction_interval,
        )
        self.contents.windows.unpin_passed(req)

    def _give_up_window(self, partners: Tensor, **_: object) -> None:
        self.contents.reclaimer.give_up_window(0, partners)

    def swa_evictable_size(self) -> int:
        pool = self._window_pool
        return 0 if pool is None else self.contents.accounts.evictable(pool)

    def swa_protected_size(self) -> int:
        pool = self._window_pool
        return 0 if pool is None else self.contents.accounts.protected(pool)

    # Eviction

    def evict(self, params: EvictParams) -> EvictResult:
        return self._evict_params(params)

    def evict_for_alloc(
        self, params: EvictParams, *, allocation_reclaim_satisfied: Callable[[], bool] | None = None
    ) -> EvictResult:
        if allocation_reclaim_satisfied is not None:
            return self._evict_params(params, allocation_reclaim_satisfied)
        if self._shares_with_states and not (params.mamba_num or self.pools.windows):
            return self._evict_params(params, self._has_more_tokens(params.num_tokens))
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
        result = EvictResult()
        if params.num_tokens or params.swa_num_tokens or ids:
            result = self._evict_params(EvictParams(params.num_tokens, params.swa_num_tokens, ids))
        everything = [(pool, self.contents.accounts.evictable(pool)) for pool in (FULL, STATE)]
        freed = self.contents.evictor.evict(
            everything, has_room, likely=[(STATE, params.mamba_num)]
        )
        result.num_tokens_evicted += freed[FULL]
        result.swa_num_tokens_evicted += sum(freed[WINDOW:])
        result.mamba_num_evicted += freed[STATE]
        return result

    def _evict_params(
        self,
        params: EvictParams,
        satisfied: Callable[[], bool] | None = None,
        allocating: bool = False,
    ) -> EvictResult:
        # FULL first: the resume points that go with it relieve the other pools too.
        amounts = [(FULL, params.num_tokens), (STATE, params.mamba_num)]
        if self._window_pool is not None:
            amounts.insert(1, (self._window_pool, params.swa_num_tokens))
        has_room = satisfied if self._shares_with_states else None
        freed = self.contents.evictor.evict(amounts, satisfied, allocating)
        if has_room is not None and params.num_tokens and not has_room():
            # SGLang asks only for KV, and stops the server if states hold the bytes.
            states = [(STATE, self.contents.accounts.evictable(STATE))]
            freed = list(map(add, freed, self.contents.evictor.evict(states, has_room)))
        return EvictResult(freed[FULL], sum(freed[WINDOW:]), freed[STATE])

    def _has_more_tokens(self, tokens: int) -> Callable[[], bool]:
        """Tells whether shared memory has room for that many more than it has now."""
        allocator = self.token_to_kv_pool_allocator
        target = allocator.available_size() + tokens

        def has_room() -> bool:
            allocator.flush_deferred_full_frees()
            return bool(allocator.available_size() >= target)

        return has_room

    def spare_state_holes(self, tokens: int) -> None:
        """Evict for an allocation that SGLang would serve with the bytes of a few freed states.

        The next request would need them back, and SGLang would then move thousands of pages.
        """
        if not self._spares_state_holes:
            return
        allocator = self.token_to_kv_pool_allocator
        kv, most = allocator.full_attn_allocator, self.pools.shared_bytes() // _HOLES_SHARE
        most = min(most, _MOST_HOLES * allocator.mamba_allocator.entry_bytes)

        def has_room() -> bool:
            allocator.flush_deferred_full_frees()
            return bool(kv.available_size() >= tokens or kv._peer_drainable_hole_bytes() > most)

        if 0 < (short := tokens - kv.available_size()) <= self.evictable_size() and not has_room():
            self.contents.evictor.evict([(FULL, short)], has_room)

    def make_room_for_state(self) -> None:
        self.evict_for_alloc(EvictParams(mamba_num=1))

    def make_room_for_load(self, tokens: int) -> bool:
        allocator = self.token_to_kv_pool_allocator
        free = allocator.full_available_size if self.pools.windows else allocator.available_size
        if free() < tokens:
            self.evict_for_alloc(EvictParams(num_tokens=tokens - free()))
        return free() >= tokens
