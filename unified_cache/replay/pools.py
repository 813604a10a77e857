"""SGLang's pools and allocators, with one tiny layer of each kind."""

from typing import Any

import numpy as np
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import (
    PureSWATokenToKVPoolAllocator,
    SWATokenToKVPoolAllocator,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_schedule
from torch import Tensor

from unified_cache.replay import versions
from unified_cache.replay.settings import Settings

FULL_LAYER, WINDOW_LAYER, STATE_LAYER = range(3)
STATE_CHUNK = 64
ON_CPU = {"device": "cpu", "enable_memory_saver": False}


def window_layers(settings: Settings) -> list[int]:
    """One for each of `settings.windows`."""
    more = range(STATE_LAYER + 1, STATE_LAYER + 1 + len(settings.more_windows))
    return [WINDOW_LAYER, *more] if settings.has_window else []


def row_width(settings: Settings) -> int:
    return min(settings.context, settings.tokens) + settings.page


def state_params() -> Any:
    state = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=2,
        n_groups=1,
        num_heads=1,
        head_dim=2,
        state_size=2,
        conv_kernel=5,
    )
    return Mamba2CacheParams(shape=state, layers=[STATE_LAYER])


def build_rows(settings: Settings) -> Any:
    common = {"size": settings.max_running, versions.ROW_WIDTH: row_width(settings), **ON_CPU}
    if not settings.has_state:
        return memory_pool.ReqToTokenPool(**common)
    return memory_pool.HybridReqToTokenPool(
        **common,
        mamba_size=settings.states,
        mamba_spec_state_size=settings.max_running,
        mamba_layer_ids=[STATE_LAYER],
        cache_params=state_params(),
        enable_mamba_extra_buffer=settings.tracks_states,
        enable_mamba_extra_buffer_lazy=settings.strategy == "extra_buffer_lazy",
        enable_overlap_schedule=not get_schedule().disable_overlap_schedule,
    )


def build_allocator(settings: Settings, rows: Any, tokens: int, window_tokens: int) -> Any:
    page, dtype = settings.page, torch.float16
    layout = {"size": tokens, "page_size": page, "dtype": dtype, **ON_CPU}
    layout |= {"head_num": 1, "head_dim": settings.head_dim}
    if settings.has_window:
        kv = SWAKVPool(
            **layout,
            size_swa=window_tokens,
            full_attention_layer_ids=[] if settings.all_window else [FULL_LAYER],
            swa_attention_layer_ids=[WINDOW_LAYER],
        )
    elif settings.has_state:
        kv = memory_pool.HybridLinearKVPool(
            **layout, full_attention_layer_ids=[FULL_LAYER], mamba_pool=rows.mamba_pool
        )
    else:
        kv = memory_pool.MHATokenToKVPool(**layout, layer_num=1)

    common = {"dtype": dtype, "device": "cpu", "kvcache": kv, "need_sort": False}
    if settings.all_window:
        return PureSWATokenToKVPoolAllocator(window_tokens, page, **common)
    if settings.window_ring:
        kv.swa_req_ring_size, common["req_to_token_pool"] = settings.window, rows
    if settings.has_window:
        return SWATokenToKVPoolAllocator(tokens, window_tokens, page, **common)
    if page > 1:
        return PagedTokenToKVPoolAllocator(tokens, page, **common)
    return TokenToKVPoolAllocator(tokens, **common)


def extend_pages(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free: Tensor, out: Tensor, page: int, _: str
) -> None:
    """Stands in for the paged allocator's CPU kernel: the same slots, several times sooner."""
    slots, free_pages, offsets = out.numpy(), free.numpy(), np.arange(page)
    at = used = 0
    for start, end, last in zip(starts.tolist(), ends.tolist(), last_slots.tolist(), strict=True):
        head = min(end - start, -start % page)
        rest = end - start - head
        pages = free_pages[used : used + -(-rest // page)]
        slots[at : at + head] = last + 1 + offsets[:head]
        slots[at + head : at + head + rest] = (pages[:, None] * page + offsets).ravel()[:rest]
        at, used = at + head + rest, used + len(pages)
