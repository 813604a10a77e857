"""SGLang's pools under --enable-unified-memory, where all components draw on one buffer."""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.runtime_context import get_schedule
from torch import Tensor

from unified_cache.replay import pools
from unified_cache.replay.pools import FULL_LAYER, STATE_LAYER
from unified_cache.replay.settings import Settings
from unified_cache.replay.versions import BEFORE_1_0


def build(settings: Settings) -> tuple[Any, Any]:
    """The table of rows and the allocator. The buffer is as large as separate pools together."""
    return _build_0_5(settings) if BEFORE_1_0 else _build_1_0(settings)


def _build_0_5(settings: Settings) -> tuple[Any, Any]:
    from sglang.srt.mem_cache import unified_memory_pool

    if settings.more_windows:
        raise ValueError("several window pools need SGLang 1.0.1.")
    heads = {"head_num": 1, "head_dim": _head_dim(settings), "v_head_dim": _head_dim(settings)}
    common = {
        **heads,
        **_layers(settings),
        **pools.ON_CPU,
        "kv_cache_dtype": torch.float16,
        "page_size": settings.page,
        "full_attention_layer_ids": [FULL_LAYER],
        "need_sort": False,
        "lazy_compaction": True,
    }
    window = {
        **{f"swa_{name}": value for name, value in heads.items()},
        "swa_attention_layer_ids": pools.window_layers(settings),
        "full_max_total_num_tokens": settings.tokens,
        "swa_max_total_num_tokens": settings.window_tokens,
    }
    state = {
        **_tracking(settings),
        "mamba_layer_ids": [STATE_LAYER],
        "mamba2_cache_params": pools.state_params(),
        "max_mamba_cache_size": settings.states,
        "model_context_len": pools.row_width(settings),
        "extra_max_context_len": 0,
        "speculative_num_draft_tokens": None,
        "disable_overlap_schedule": get_schedule().disable_overlap_schedule,
    }
    if not settings.has_state:
        built = unified_memory_pool.init_unified_swa_pools(**common, **window)
        return pools.build_rows(settings), built.token_to_kv_pool_allocator
    if settings.has_window:
        built = unified_memory_pool.init_unified_mamba_swa_pools(**common, **window, **state)
    else:
        built = unified_memory_pool.init_unified_mamba_pools(
            **common,
            **state,
            max_total_num_tokens=settings.tokens,
            is_draft_worker=False,
            use_mla_backend=False,
        )
    return built.req_to_token_pool, built.token_to_kv_pool_allocator


def _build_1_0(settings: Settings) -> tuple[Any, Any]:
    from sglang.srt.mem_cache.kv import build, decl, sizing

    size = _head_dim(settings)
    heads = decl.MHAGeometry(
        head_num=1, head_dim=size, v_head_dim=size, kv_cache_dtype=torch.float16
    )
    state = pools.state_params() if settings.has_state else None
    storage = build.build_unified_pools(
        decls=decl.kv_layer_decls(
            full_layer_ids=[FULL_LAYER],
            full_geometry=heads,
            windows=[
                decl.WindowLayers(layer_ids=(layer,), geometry=heads, window=window)
                for layer, window in zip(
                    pools.window_layers(settings), settings.windows, strict=True
                )
            ],
            state_layer_ids=[STATE_LAYER] * settings.has_state,
            state_geometry=state and decl.StateGeometry.of(state),
            checkpoint_interval=max(pools.STATE_CHUNK, settings.page),
        ),
        page_size=settings.page,
        sizing=sizing.KVSizingInputs(
            full_tokens=settings.tokens,
            window_tokens=settings.window_tokens if settings.has_window else None,
            state_slots=settings.states if settings.has_state else None,
            req_to_token_row_width=pools.row_width(settings),
        ),
        ctx=build.UnifiedBuildContext(
            **_layers(settings),
            **_tracking(settings),
            **pools.ON_CPU,
            need_sort=False,
            state_cache_params=state,
            launches_before_result=not get_schedule().disable_overlap_schedule,
        ),
    )
    return storage.requests, storage._allocator


def _head_dim(settings: Settings) -> int:
    return -(-settings.head_dim // 8) * 8  # a row must be a multiple of 16 bytes


def _layers(settings: Settings) -> dict[str, int]:
    return {"start_layer": 0, "end_layer": STATE_LAYER + 1 + len(settings.more_windows)}


def _tracking(settings: Settings) -> dict[str, Any]:
    return {
        "max_num_reqs": settings.max_running,
        "enable_mamba_extra_buffer": settings.tracks_states,
        "enable_mamba_extra_buffer_lazy": settings.strategy == "extra_buffer_lazy",
    }


class _ExtendKernel:
    """Stands in for the one Triton kernel of these pools that has no CPU form."""

    def __getitem__(self, _grid: Any) -> "_ExtendKernel":
        return self

    def __call__(
        self, starts: Tensor, ends: Tensor, last: Tensor, free: Tensor, out: Tensor, *sizes: int
    ) -> None:
        pools.extend_pages(starts, ends, last, free, out, sizes[-1], "cpu")


def on_cpu() -> AbstractContextManager[object]:
    name = "allocator.unified_sub_pool" if BEFORE_1_0 else "kv.alloc.chain"
    module = import_module(f"sglang.srt.mem_cache.{name}")
    return patch.object(module, "alloc_extend_kernel", _ExtendKernel())
