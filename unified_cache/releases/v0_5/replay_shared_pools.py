"""The pools of SGLang 0.5 under --enable-unified-memory."""

from collections.abc import Callable

import torch
from sglang.srt.mem_cache import unified_memory_pool
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Allocator, Rows, TreeCache
from unified_cache.releases import interfaces
from unified_cache.releases.layout import Layout


class ReplaySharedPools(interfaces.ReplaySharedPools):
    extend_kernel = "sglang.srt.mem_cache.allocator.unified_sub_pool.alloc_extend_kernel"

    def build(self, layout: Layout, plain_rows: Callable[[], Rows]) -> tuple[Rows, Allocator]:
        if len(layout.windows) > 1:
            raise ValueError("several window pools need SGLang 1.0.1.")
        heads = {"head_num": 1, "head_dim": layout.head_dim, "v_head_dim": layout.head_dim}
        common = {
            **heads,
            "start_layer": 0,
            "end_layer": layout.layer_count,
            "device": "cpu",
            "enable_memory_saver": False,
            "kv_cache_dtype": torch.float16,
            "page_size": layout.page,
            "full_attention_layer_ids": [layout.full_layer],
            "need_sort": False,
            "lazy_compaction": True,
        }
        window = {
            "swa_head_num": 1,
            "swa_head_dim": layout.window_head_dim,
            "swa_v_head_dim": layout.window_head_dim,
            "swa_attention_layer_ids": list(layout.windows),
            "full_max_total_num_tokens": layout.tokens,
            "swa_max_total_num_tokens": layout.window_tokens,
        }
        if layout.state is None:
            built = unified_memory_pool.init_unified_swa_pools(**common, **window)
            return plain_rows(), built.token_to_kv_pool_allocator
        state = {
            "max_num_reqs": layout.max_running,
            "enable_mamba_extra_buffer": layout.tracks_states,
            "enable_mamba_extra_buffer_lazy": layout.lazy_tracking,
            "mamba_layer_ids": list(layout.state.layers),
            "mamba2_cache_params": layout.state,
            "max_mamba_cache_size": layout.states,
            "model_context_len": layout.row_width,
            "extra_max_context_len": 0,
            "speculative_num_draft_tokens": None,
            "disable_overlap_schedule": get_schedule().disable_overlap_schedule,
        }
        if layout.windows:
            built = unified_memory_pool.init_unified_mamba_swa_pools(**common, **window, **state)
        else:
            built = unified_memory_pool.init_unified_mamba_pools(
                **common,
                **state,
                max_total_num_tokens=layout.tokens,
                is_draft_worker=False,
                use_mla_backend=False,
            )
        return built.req_to_token_pool, built.token_to_kv_pool_allocator

    def window_allocators(self, allocator: Allocator) -> list[Allocator]:
        return [allocator.swa_attn_allocator] if hasattr(allocator, "swa_attn_allocator") else []

    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        allocator = cache.token_to_kv_pool_allocator
        return allocator.check_decode_capacity(num_tokens=tokens, tree_cache=cache)
