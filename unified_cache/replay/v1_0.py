"""How a replay drives SGLang 1.0. `release.Release` describes each member."""

from collections.abc import Callable

import torch

from unified_cache.engine.objects import Adder, Allocator, Batch, Req, Rows, SglangObject, TreeCache
from unified_cache.replay.release import Layout, Release, StatePool, WindowUse, imported


class Release10(Release):
    req_class = imported("managers.req:Req")
    finish_length = imported("managers.req_types:FINISH_LENGTH")
    policy_class = imported("managers.schedule_policies.planner:SchedulePlanner")
    adder_class = imported("managers.scheduler_components.prefill_admission:PrefillAdder")
    verdicts = imported("managers.scheduler_components.prefill_admission:AddReqResult")
    storage_module = imported("mem_cache.static_kv_storage")

    has_checkpoint_levels = True
    row_width_option = "row_width"

    # Sizing a real launch line

    def choose_kernels(self, model_config: SglangObject) -> None:
        from sglang.srt.configs.model_execution import ModelRole, resolve_model_execution_configs
        from sglang.srt.runtime_context import install_model_execution_configs

        configs = resolve_model_execution_configs({ModelRole.TARGET: model_config})
        install_model_execution_configs(configs)

    def check_shared(self, configurator: SglangObject) -> None:
        """This release checks as it sizes the pools."""

    def state_slots(self, configurator: SglangObject) -> int:
        shared = configurator._unified_sized
        return super().state_slots(configurator) if shared is None else shared.state_units[0][1]

    # Pools

    def build_shared(
        self, layout: Layout, plain_rows: Callable[[], Rows]
    ) -> tuple[Rows, Allocator]:
        from sglang.srt.mem_cache.kv import build, decl, sizing
        from sglang.srt.runtime_context import get_schedule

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
                device=layout.device,
                enable_memory_saver=False,
                need_sort=False,
                state_cache_params=state,
                launches_before_result=not get_schedule().disable_overlap_schedule,
            ),
        )
        return storage.requests, storage.allocator

    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        if layout.state is not None and not layout.shared:
            allocator.state = rows.state
        storage = self.storage_module.kv_storage_of(rows, allocator)
        storage.bind_window_retention(layout.first_window, None)

    def state_pool(self, rows: Rows, allocator: Allocator) -> StatePool:
        state = allocator.state
        return StatePool(
            state.pool, state.slots, lambda slots: allocator.state_ids(state.sub_pool).ids(slots)
        )

    def window_allocators(self, allocator: Allocator) -> list[Allocator]:
        return list(allocator.window_allocators.values())

    def window_size(self, cache: TreeCache, use: WindowUse) -> int:
        names = cache.token_to_kv_pool_allocator.window_pool_names()
        return sum(map(getattr(cache, f"window_{use}_size"), names))

    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None:
        windows = dict.fromkeys(cache.token_to_kv_pool_allocator.window_pool_names(), window_tokens)
        cache.evict(
            self.evict_params(num_tokens=tokens, window_num_tokens=windows, mamba_num=states)
        )

    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        from sglang.srt.mem_cache.capacity import check_decode_capacity

        return check_decode_capacity(cache, cache.token_to_kv_pool_allocator, num_tokens=tokens)

    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
        rows, allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        shape = self.storage_module.StaticPoolShape(
            has_window=bool(layout.windows),
            has_state=layout.state is not None,
            token_capacity=tokens,
            window=layout.first_window,
            full_tokens_per_layer=tokens,
            swa_tokens_per_layer=window_tokens or None,
        )
        observer = self.observer_class(
            tree_cache=cache,
            token_to_kv_pool_allocator=allocator,
            storage=self.storage_module.kv_storage_of(rows, allocator, shape=shape),
            session_controller=None,
            hisparse_coordinator=None,
            enable_hisparse=False,
        )
        return self.checker_class(
            tree_cache=cache,
            token_to_kv_pool_allocator=allocator,
            req_to_token_pool=rows,
            pool_stats_observer=observer,
            page_size=layout.page,
            scheduler_stage_metrics=None,
        )

    # Batches

    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch:
        pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        return self.batch_class.init_new(
            reqs, *pools, cache, model_config, self.no_speculation, chunked_req=chunked
        )

    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        return bool(batch.mamba_lazy_prealloc_at_boundary(torch.tensor([True])))

    # Admission

    def order(
        self, policy: SglangObject, waiting: list[Req], running: Batch, processed_tokens: int
    ) -> list[Req]:
        return policy.calc_priority(waiting, running.reqs, processed_tokens)

    def chunk_limit(
        self, policy: SglangObject, adder: Adder, req: Req, waiting: list[Req], processed: int
    ) -> int | None:
        room = adder.rem_chunk_tokens or 0
        return policy.chunked_req_limit(
            req, waiting, room, adder.page_size, processed_tokens=processed
        )

    def is_closed(self, adder: Adder) -> bool:
        return super().is_closed(adder) or adder.chunked_req_waits

    def defers_state_slots(self, adder: Adder) -> bool:
        return adder.memory_budget.has_state_slots

    def match(self, cache: TreeCache, adder: Adder, req: Req) -> None:
        req.init_next_round_input(cache, defer_cow_slot=self.defers_state_slots(adder))


RELEASE = Release10()
