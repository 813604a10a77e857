"""Where the schedulers of SGLang 0.5.23 and 1.0.1 differ."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import sglang
import torch
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components.invariant_checker import SchedulerInvariantChecker
from sglang.srt.managers.scheduler_components.pool_stats_observer import SchedulerPoolStatsObserver
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from unified_cache.replay.settings import Settings

BEFORE_1_0 = sglang.__version__.startswith("0.")


def _moved(name: str, before: str, after: str) -> Any:
    return getattr(import_module(f"sglang.srt.managers.{before if BEFORE_1_0 else after}"), name)


Req = _moved("Req", "schedule_batch", "req")
FINISH_ABORT = _moved("FINISH_ABORT", "schedule_batch", "req_types")
FINISH_LENGTH = _moved("FINISH_LENGTH", "schedule_batch", "req_types")
AddReqResult = _moved("AddReqResult", "schedule_policy", "scheduler_components.prefill_admission")
PrefillAdder = _moved("PrefillAdder", "schedule_policy", "scheduler_components.prefill_admission")
ROW_WIDTH = "max_context_len" if BEFORE_1_0 else "row_width"


def bind_pools(settings: Settings, rows: Any, allocator: Any) -> None:
    if BEFORE_1_0:
        return
    if settings.has_state and not settings.shared:
        allocator.state = rows.state
    window = settings.window if settings.has_window else None
    _storage(rows, allocator).bind_window_retention(window, None)


class StatePool(NamedTuple):
    buffers: Any
    slots: Any
    """The allocator."""
    locate: Any
    """Where in the buffers some slots lie at present."""


def state_pool(rows: Any, allocator: Any) -> StatePool:
    if BEFORE_1_0:
        return StatePool(rows.mamba_pool, rows.mamba_allocator, rows.translate_mamba_indices)
    state = allocator.state
    return StatePool(
        state.pool, state.slots, lambda slots: allocator.state_ids(state.sub_pool).ids(slots)
    )


def _storage(rows: Any, allocator: Any, **shape: Any) -> Any:
    from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of

    return kv_storage_of(rows, allocator, shape=StaticPoolShape(**shape) if shape else None)


def invariant_checker(settings: Settings, cache: Any, tokens: int, window_tokens: int) -> Any:
    rows, allocator = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
    sizes = {"full_tokens_per_layer": tokens, "swa_tokens_per_layer": window_tokens or None}
    common = {"tree_cache": cache, "token_to_kv_pool_allocator": allocator}
    observer: dict[str, Any] = {"session_controller": None, "hisparse_coordinator": None}
    checker: dict[str, Any] = {"page_size": settings.page, "scheduler_stage_metrics": None}
    if BEFORE_1_0:
        common |= sizes | {
            "req_to_token_pool": rows,
            "is_hybrid_swa": settings.has_window,
            "is_hybrid_ssm": settings.has_state,
            "max_total_num_tokens": tokens,
        }
        checker["disaggregation_mode"] = DisaggregationMode.NULL
        checker["get_last_batch"] = checker["get_running_batch"] = lambda: None
    else:
        checker["req_to_token_pool"] = rows
        observer["storage"] = _storage(
            rows,
            allocator,
            has_window=settings.has_window,
            has_state=settings.has_state,
            token_capacity=tokens,
            window=settings.window if settings.has_window else None,
            **sizes,
        )
    stats = SchedulerPoolStatsObserver(**common, **observer, enable_hisparse=False)
    return SchedulerInvariantChecker(**common, **checker, pool_stats_observer=stats)


def tree_check_enabled() -> AbstractContextManager[object]:
    if BEFORE_1_0:
        return envs.SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK.override(True)
    return nullcontext()


def evict_params(allocator: Any, tokens: int, window_tokens: int, states: int) -> Any:
    if BEFORE_1_0:
        return EvictParams(num_tokens=tokens, swa_num_tokens=window_tokens, mamba_num=states)
    windows = dict.fromkeys(allocator.window_pool_names(), window_tokens)
    return EvictParams(num_tokens=tokens, window_num_tokens=windows, mamba_num=states)


def window_size(cache: Any, kind: str) -> int:
    """How many window slots the cache holds that are "evictable", or "protected"."""
    if BEFORE_1_0:
        return getattr(cache, f"swa_{kind}_size")()
    names = cache.token_to_kv_pool_allocator.window_pool_names()
    return sum(map(getattr(cache, f"window_{kind}_size"), names))


def window_allocators(allocator: Any) -> list[Any]:
    """Those inside an allocator of shared pools."""
    if BEFORE_1_0:
        return [allocator.swa_attn_allocator] if hasattr(allocator, "swa_attn_allocator") else []
    return list(allocator.window_allocators.values())


def shared_pools_fit(cache: Any, tokens: int) -> bool:
    """Make room for decoding as the scheduler does, and tell whether there is."""
    allocator = cache.token_to_kv_pool_allocator
    if BEFORE_1_0:
        return allocator.check_decode_capacity(num_tokens=tokens, tree_cache=cache)
    from sglang.srt.mem_cache.capacity import check_decode_capacity

    return check_decode_capacity(cache, allocator, num_tokens=tokens)


def new_batch(reqs: list[Any], cache: Any, model_config: Any, chunked: Any = None) -> Any:
    pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
    overlap = (False,) if BEFORE_1_0 else ()
    return ScheduleBatch.init_new(
        reqs, *pools, cache, model_config, *overlap, SpeculativeAlgorithm.NONE, chunked_req=chunked
    )


def prepare_lazy_tracking(batch: Any, grid: int) -> bool:
    """Find a slot for a batch of one request at a tracking boundary. False if it must skip it."""
    if BEFORE_1_0:
        batch.seq_lens_cpu = torch.tensor([grid])
        batch.mamba_lazy_prealloc_at_boundary(grid)
        return True
    return bool(batch.mamba_lazy_prealloc_at_boundary(torch.tensor([True])))


class Planner:
    """The schedule policy, and the rules of admission that depend on the version."""

    def __init__(self, cache: Any) -> None:
        schedule = get_schedule()
        name = "SchedulePolicy" if BEFORE_1_0 else "SchedulePlanner"
        self.processed_tokens = 0
        """The clock by which some policies age a waiting request."""
        self._cache = cache
        self._policy = _moved(name, "schedule_policy", "schedule_policies.planner")(
            schedule.schedule_policy,
            cache,
            cache.cache_controller is not None,
            schedule.enable_priority_scheduling,
            schedule.schedule_low_priority_values_first,
        )

    def order(self, waiting: list[Any], running_batch: Any) -> list[Any]:
        if BEFORE_1_0:
            self._policy.calc_priority(waiting, running_batch, self.processed_tokens)
            return waiting
        return self._policy.calc_priority(waiting, running_batch.reqs, self.processed_tokens)

    def continue_chunk(self, adder: Any, req: Any, waiting: list[Any]) -> Any:
        """Add the next chunk. Return the request if more of it is left."""
        req.init_next_round_input()
        asked = req, waiting, adder.rem_chunk_tokens or 0, self._cache.page_size
        adder.chunked_req_limit = (
            self._policy.shortest_prefill_chunk_limit(*asked)
            if BEFORE_1_0
            else self._policy.chunked_req_limit(*asked, processed_tokens=self.processed_tokens)
        )
        return adder.add_chunked_req(req)

    @staticmethod
    def is_closed(adder: Any) -> bool:
        return adder.budget_state() == AddReqResult.OTHER or (
            not BEFORE_1_0 and adder.chunked_req_waits
        )

    @staticmethod
    def defers_state_slots(adder: Any) -> bool:
        """Whether a request gets its working slot after admission, and not from its match."""
        return not BEFORE_1_0 and adder.memory_budget.has_state_slots

    def match(self, adder: Any, req: Any) -> None:
        options = {"defer_cow_slot": True} if self.defers_state_slots(adder) else {}
        req.init_next_round_input(self._cache, **options)
