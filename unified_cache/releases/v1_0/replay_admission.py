"""How SGLang 1.0 orders and admits waiting requests."""

from sglang.srt.managers.schedule_policies.planner import SchedulePlanner
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Adder, Batch, Req, TreeCache
from unified_cache.releases import interfaces


class ReplayAdmission(interfaces.ReplayAdmission):
    adder_class = PrefillAdder
    go_on = AddReqResult.CONTINUE

    def __init__(self, cache: TreeCache) -> None:
        schedule = get_schedule()
        self._cache = cache
        self._policy = SchedulePlanner(
            schedule.schedule_policy,
            cache,
            cache.cache_controller is not None,
            schedule.enable_priority_scheduling,
            schedule.schedule_low_priority_values_first,
        )

    def order(self, waiting: list[Req], running: Batch, processed_tokens: int) -> list[Req]:
        return self._policy.calc_priority(waiting, running.reqs, processed_tokens)

    def chunk_limit(
        self, adder: Adder, req: Req, waiting: list[Req], processed_tokens: int
    ) -> int | None:
        room = adder.rem_chunk_tokens or 0
        return self._policy.chunked_req_limit(
            req, waiting, room, self._cache.page_size, processed_tokens=processed_tokens
        )

    def is_closed(self, adder: Adder) -> bool:
        return adder.budget_state() == AddReqResult.OTHER or adder.chunked_req_waits

    def defers_state_slots(self, adder: Adder) -> bool:
        return adder.memory_budget.has_state_slots

    def match(self, adder: Adder, req: Req) -> None:
        req.init_next_round_input(self._cache, defer_cow_slot=self.defers_state_slots(adder))
