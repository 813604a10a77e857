"""The pools of SGLang 1.0 under --enable-unified-memory."""

from collections.abc import Callable

import torch
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.mem_cache.kv import build, decl, sizing
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Allocator, Rows, TreeCache
from unified_cache.releases import interfaces
from unified_cache.releases.layout import Layout


class ReplaySharedPools(interfaces.ReplaySharedPools):
    extend_kernel = "sglang.srt.mem_cache.kv.alloc.chain.alloc_extend_kernel"

    def build(self, layout: Layout, plain_rows: Callable[[], Rows]) -> tuple[Rows, Allocator]:
        state = layout.state
        heads, window_heads = (
            decl.MHAGeometry(
                head_num=1, head_dim=size, v_head_dim=size, kv_cache_dtype=torch.float16
            )
            for size in (layout.head_dim, layout.window_head_dim)
        )
        storage = build.build_unified_pools(
            decls=decl.kv_layer_decls(
                full_layer_ids=[layout.full_layer],
                full_geometry=heads,
                windows=[
                    decl.WindowLayers(layer_ids=(layer,), geometry=window_heads, window=window)
                    for layer, window in layout.windows.items()
                ],
                state_layer_ids=list(state.layers) if state else [],
                state_geometry=state and decl.StateGeometry.of(state),
                checkpoint_interval=layout.state_interval,
            ),
            page_size=layout.page,
            sizing=sizing.KVSizingInputs(
                full_tokens=layout.tokens,
                window_tokens=layout.window_tokens if layout.windows else None,
                state_slots=layout.states if state else None,
                req_to_token_row_width=layout.row_width,
            ),
            ctx=build.UnifiedBuildContext(
                start_layer=0,
                end_layer=layout.layer_count,
                max_num_reqs=layout.max_running,
                enable_mamba_extra_buffer=layout.tracks_states,
                enable_mamba_extra_buffer_lazy=layout.lazy_tracking,
                device="cpu",
                enable_memory_saver=False,
                need_sort=False,
                state_cache_params=state,
                launches_before_result=not get_schedule().disable_overlap_schedule,
            ),
        )
        return storage.requests, storage._allocator

    def window_allocators(self, allocator: Allocator) -> list[Allocator]:
        return list(allocator.window_allocators.values())

    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        return check_decode_capacity(cache, cache.token_to_kv_pool_allocator, num_tokens=tokens)
