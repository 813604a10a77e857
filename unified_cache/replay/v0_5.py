"""How a replay drives SGLang 0.5. `release.Release` describes each member."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MappingProxyType

import torch

from unified_cache.engine.objects import Adder, Allocator, Batch, Req, Rows, SglangObject, TreeCache
from unified_cache.replay.release import Layout, Release, StatePool, WindowUse, imported

_SAMPLING = "sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo"


class Release05(Release):
    req_class = imported("managers.schedule_batch:Req")
    finish_length = imported("managers.schedule_batch:FINISH_LENGTH")
    policy_class = imported("managers.schedule_policy:SchedulePolicy")
    adder_class = imported("managers.schedule_policy:PrefillAdder")
    verdicts = imported("managers.schedule_policy:AddReqResult")

    has_checkpoint_levels = False
    row_width_option = "max_context_len"
    stand_ins = MappingProxyType({f"{_SAMPLING}.from_schedule_batch": lambda *_: None})

    # Sizing a real launch line

    def choose_kernels(self, model_config: SglangObject) -> None:
        """This release sizes the pools without them."""

    def check_shared(self, configurator: SglangObject) -> None:
        if configurator.mambaish_config is not None:
            configurator._fused_draft_for_mamba_factory()
        elif configurator.is_hybrid_swa:
            configurator._fused_draft_for_swa_factory()
        else:
            raise ValueError("--enable-unified-memory needs a model with windows or states.")

    # Pools

    def build_shared(
        self, layout: Layout, plain_rows: Callable[[], Rows]
    ) -> tuple[Rows, Allocator]:
        from sglang.srt.mem_cache import unified_memory_pool
        from sglang.srt.runtime_context import get_schedule

        if len(layout.windows) > 1:
            raise ValueError("several window pools need SGLang 1.0.1.")
        heads = {"head_num": 1, "head_dim": layout.head_dim, "v_head_dim": layout.head_dim}
        common = {
            **heads,
            "start_layer": 0,
            "end_layer": layout.layer_count,
            "device": layout.device,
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

    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        """In this release the pools' constructors do it."""

    def state_pool(self, rows: Rows, allocator: Allocator) -> StatePool:
        return StatePool(rows.mamba_pool, rows.mamba_allocator, rows.translate_mamba_indices)

    def window_allocators(self, allocator: Allocator) -> list[Allocator]:
        return [allocator.swa_attn_allocator] if hasattr(allocator, "swa_attn_allocator") else []

    def window_size(self, cache: TreeCache, use: WindowUse) -> int:
        return getattr(cache, f"swa_{use}_size")()

    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None:
        cache.evict(
            self.evict_params(num_tokens=tokens, swa_num_tokens=window_tokens, mamba_num=states)
        )

    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        allocator = cache.token_to_kv_pool_allocator
        return allocator.check_decode_capacity(num_tokens=tokens, tree_cache=cache)

    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
        from sglang.srt.disaggregation.utils import DisaggregationMode

        pools = {
            "tree_cache": cache,
            "token_to_kv_pool_allocator": cache.token_to_kv_pool_allocator,
            "req_to_token_pool": cache.req_to_token_pool,
            "is_hybrid_swa": bool(layout.windows),
            "is_hybrid_ssm": layout.state is not None,
            "max_total_num_tokens": tokens,
            "full_tokens_per_layer": tokens,
            "swa_tokens_per_layer": window_tokens or None,
        }
        observer = self.observer_class(
            **pools, session_controller=None, hisparse_coordinator=None, enable_hisparse=False
        )
        return self.checker_class(
            **pools,
            pool_stats_observer=observer,
            page_size=layout.page,
            scheduler_stage_metrics=None,
            disaggregation_mode=DisaggregationMode.NULL,
            get_last_batch=lambda: None,
            get_running_batch=lambda: None,
        )

    def tree_check_enabled(self) -> AbstractContextManager[object]:
        from sglang.srt.environ import envs

        return envs.SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK.override(True)

    # Batches

    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch:
        pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        overlap = False
        return self.batch_class.init_new(
            reqs, *pools, cache, model_config, overlap, self.no_speculation, chunked_req=chunked
        )

    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        batch.seq_lens_cpu = torch.tensor([grid])
        batch.mamba_lazy_prealloc_at_boundary(grid)
        return True

    # Admission

    def order(
        self, policy: SglangObject, waiting: list[Req], running: Batch, processed_tokens: int
    ) -> list[Req]:
        policy.calc_priority(waiting, running, processed_tokens)
        return waiting

    def chunk_limit(
        self, policy: SglangObject, adder: Adder, req: Req, waiting: list[Req], processed: int
    ) -> int | None:
        room = adder.rem_chunk_tokens or 0
        return policy.shortest_prefill_chunk_limit(req, waiting, room, adder.page_size)


RELEASE = Release05()
