"""How the scheduler of SGLang 1.0 counts and checks its pools."""

from contextlib import AbstractContextManager, nullcontext

from sglang.srt.configs.model_execution import ModelRole, resolve_model_execution_configs
from sglang.srt.managers.scheduler_components.invariant_checker import SchedulerInvariantChecker
from sglang.srt.managers.scheduler_components.pool_stats_observer import SchedulerPoolStatsObserver
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.runtime_context import get_schedule, install_model_execution_configs

from unified_cache.engine.objects import Allocator, Rows, SglangObject, TreeCache
from unified_cache.releases import interfaces
from unified_cache.releases.layout import Layout


class ReplayPools(interfaces.ReplayPools):
    row_width_option = "row_width"

    def choose_kernels(self, model_config: SglangObject) -> None:
        configs = resolve_model_execution_configs({ModelRole.TARGET: model_config})
        install_model_execution_configs(configs)

    def check_shared(self, configurator: SglangObject) -> None:
        """Sizing has done it."""

    def state_slots(self, configurator: SglangObject) -> int:
        shared = configurator._unified_sized
        return get_schedule().max_mamba_cache_size if shared is None else shared.state_units[0][1]

    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        if layout.state is not None and not layout.shared:
            allocator.state = rows.state
        kv_storage_of(rows, allocator).bind_window_retention(layout.first_window, None)

    def state_pool(self, rows: Rows, allocator: Allocator) -> interfaces.StatePool:
        state = allocator.state
        return interfaces.StatePool(
            state.pool, state.slots, lambda slots: allocator.state_ids(state.sub_pool).ids(slots)
        )

    def window_size(self, cache: TreeCache, holding: interfaces.Holding) -> int:
        names = cache.token_to_kv_pool_allocator.window_pool_names()
        return sum(map(getattr(cache, f"window_{holding}_size"), names))

    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None:
        windows = dict.fromkeys(cache.token_to_kv_pool_allocator.window_pool_names(), window_tokens)
        cache.evict(EvictParams(num_tokens=tokens, window_num_tokens=windows, mamba_num=states))

    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
        rows, allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        shape = StaticPoolShape(
            has_window=bool(layout.windows),
            has_state=layout.state is not None,
            token_capacity=tokens,
            window=layout.first_window,
            full_tokens_per_layer=tokens,
            swa_tokens_per_layer=window_tokens or None,
        )
        observer = SchedulerPoolStatsObserver(
            tree_cache=cache,
            token_to_kv_pool_allocator=allocator,
            storage=kv_storage_of(rows, allocator, shape=shape),
            session_controller=None,
            hisparse_coordinator=None,
            enable_hisparse=False,
        )
        return SchedulerInvariantChecker(
            tree_cache=cache,
            token_to_kv_pool_allocator=allocator,
            req_to_token_pool=rows,
            pool_stats_observer=observer,
            page_size=layout.page,
            scheduler_stage_metrics=None,
        )

    def tree_check_enabled(self) -> AbstractContextManager[object]:
        return nullcontext()
