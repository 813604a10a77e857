"""How the scheduler of SGLang 0.5 counts and checks its pools."""

from contextlib import AbstractContextManager

from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.environ import envs
from sglang.srt.managers.scheduler_components.invariant_checker import SchedulerInvariantChecker
from sglang.srt.managers.scheduler_components.pool_stats_observer import SchedulerPoolStatsObserver
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Allocator, Rows, SglangObject, TreeCache
from unified_cache.releases import interfaces
from unified_cache.releases.layout import Layout


class ReplayPools(interfaces.ReplayPools):
    row_width_option = "max_context_len"

    def choose_kernels(self, model_config: SglangObject) -> None:
        """Sizing does not ask for them."""

    def check_shared(self, configurator: SglangObject) -> None:
        if configurator.mambaish_config is not None:
            configurator._fused_draft_for_mamba_factory()
        elif configurator.is_hybrid_swa:
            configurator._fused_draft_for_swa_factory()
        else:
            raise ValueError("--enable-unified-memory needs a model with windows or states.")

    def state_slots(self, configurator: SglangObject) -> int:
        return get_schedule().max_mamba_cache_size

    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        """Their constructors have done it."""

    def state_pool(self, rows: Rows, allocator: Allocator) -> interfaces.StatePool:
        return interfaces.StatePool(
            rows.mamba_pool, rows.mamba_allocator, rows.translate_mamba_indices
        )

    def window_size(self, cache: TreeCache, holding: interfaces.Holding) -> int:
        return getattr(cache, f"swa_{holding}_size")()

    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None:
        cache.evict(EvictParams(num_tokens=tokens, swa_num_tokens=window_tokens, mamba_num=states))

    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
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
        observer = SchedulerPoolStatsObserver(
            **pools, session_controller=None, hisparse_coordinator=None, enable_hisparse=False
        )
        return SchedulerInvariantChecker(
            **pools,
            pool_stats_observer=observer,
            page_size=layout.page,
            scheduler_stage_metrics=None,
            disaggregation_mode=DisaggregationMode.NULL,
            get_last_batch=lambda: None,
            get_running_batch=lambda: None,
        )

    def tree_check_enabled(self) -> AbstractContextManager[object]:
        return envs.SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK.override(True)
