"""SGLang's pools and allocators, with one tiny layer of each kind."""

from itertools import count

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

from unified_cache.engine.objects import Allocator, Rows, SglangObject
from unified_cache.replay.release import Layout, release
from unified_cache.replay.settings import Settings

FULL_LAYER, WINDOW_LAYER, STATE_LAYER = range(3)
# A token in shared memory takes a multiple of 32 bytes: a key and a value of 8 float16 numbers.
_UNIT_BYTES, _UNIT_DIM = 32, 8
_STATE_ALIGNMENT = 64
"""SGLang 1.0.1 pads each part of a state in shared memory to a multiple of these bytes."""


def window_layers(settings: Settings) -> list[int]:
    """The layer id for each of `settings.windows`."""
    more = range(STATE_LAYER + 1, STATE_LAYER + 1 + len(settings.more_windows))
    return [WINDOW_LAYER, *more] if settings.has_window else []


def row_width(settings: Settings) -> int:
    return min(settings.context, settings.most_tokens) + settings.page


def state_params(heads: int = 1) -> SglangObject:
    state = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=2,
        n_groups=1,
        num_heads=heads,
        head_dim=2,
        state_size=2,
        conv_kernel=5,
    )
    return Mamba2CacheParams(shape=state, layers=[STATE_LAYER])


def _widths(settings: Settings) -> tuple[int, int, int]:
    """The head dimensions of a FULL and a window token, and the heads of a state.

    Shared pools trade slots by their bytes, so the tiny layers need a real model's proportions.
    This finds the smallest sizes that have them to within 1%. For example, if a model's window
    token costs 2.5 FULL tokens, the head dimensions are 16 and 40.
    """
    if not settings.shared:
        return settings.head_dim, settings.head_dim, 1
    units = -(-settings.head_dim // _UNIT_DIM)
    if (real := settings.slot_bytes) is None:
        return units * _UNIT_DIM, units * _UNIT_DIM, 1
    one, two = (state_params(heads).mamba_cache_per_req for heads in (1, 2))
    for full in count(units):
        window, state = (full * size / real.tokens for size in real[1:])
        state *= _UNIT_BYTES
        heads = max(1, 1 + int(state - one) // (two - one))
        parts = 2 * one - two, heads * (two - one)  # the convolution's, and the heads'
        padded = sum(-(-part // _STATE_ALIGNMENT) * _STATE_ALIGNMENT for part in parts)
        fitted = (round(window), window), (sum(parts), state), (padded, state)
        if all(abs(got - wanted) <= wanted / 100 for got, wanted in fitted if wanted):
            return full * _UNIT_DIM, max(1, round(window)) * _UNIT_DIM, heads
    raise AssertionError


def layout_of(settings: Settings) -> Layout:
    head_dim, window_head_dim, state_heads = _widths(settings)
    return Layout(
        device=settings.device,
        page=settings.page,
        tokens=settings.tokens // settings.page * settings.page,
        window_tokens=settings.window_tokens // settings.page * settings.page,
        states=settings.states,
        max_running=settings.max_running,
        row_width=row_width(settings),
        head_dim=head_dim,
        window_head_dim=window_head_dim,
        layer_count=STATE_LAYER + 1 + len(settings.more_windows),
        full_layer=FULL_LAYER,
        windows=dict(zip(window_layers(settings), settings.windows, strict=True)),
        state=state_params(state_heads) if settings.has_state else None,
        state_interval=max(settings.state_chunk, settings.page),
        tracks_states=settings.tracks_states,
        lazy_tracking=settings.strategy == "extra_buffer_lazy",
        shared=settings.shared,
    )


def build(settings: Settings, tokens: int, window_tokens: int) -> tuple[Rows, Allocator]:
    layout = layout_of(settings)
    if settings.shared:
        try:
            rows, allocator = release().build_shared(layout, lambda: _build_rows(settings))
        except RuntimeError as error:  # how SGLang refuses a memory that is too small
            pools = settings.describe_pools()
            raise ValueError(f"a replay cannot build {pools}: {error}.") from error
    else:
        rows = _build_rows(settings)
        allocator = _build_allocator(settings, rows, tokens, window_tokens)
    release().bind(layout, rows, allocator)
    return rows, allocator


def _placement(settings: Settings) -> dict[str, object]:
    return {"device": settings.device, "enable_memory_saver": False}


def _build_rows(settings: Settings) -> Rows:
    common = {
        "size": settings.max_running,
        release().row_width_option: row_width(settings),
        **_placement(settings),
    }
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


def _build_allocator(settings: Settings, rows: Rows, tokens: int, window_tokens: int) -> Allocator:
    page, dtype = settings.page, torch.float16
    layout = {"size": tokens, "page_size": page, "dtype": dtype, **_placement(settings)}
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

    common = {"dtype": dtype, "device": settings.device, "kvcache": kv, "need_sort": False}
    if settings.all_window:
        return PureSWATokenToKVPoolAllocator(window_tokens, page, **common)
    if settings.window_ring:
        kv.swa_req_ring_size, common["req_to_token_pool"] = settings.window, rows
    if settings.has_window:
        return SWATokenToKVPoolAllocator(tokens, window_tokens, page, **common)
    if page > 1:
        return PagedTokenToKVPoolAllocator(tokens, page, **common)
    return TokenToKVPoolAllocator(tokens, **common)
