"""How SGLang 0.5 orders and admits waiting requests."""

from sglang.srt.managers.schedule_policy import AddReqResult, PrefillAdder, SchedulePolicy
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Adder, Batch, Req, TreeCache
from unified_cache.releases import interfaces


class ReplayAdmission(interfaces.ReplayAdmission):
    adder_class = PrefillAdder
    go_on = AddReqResult.CONTINUE

    def __init__(self, cache: TreeCache) -> None:
        schedule = get_schedule()
        self._cache = cache
        self._policy = SchedulePolicy(
            schedule.schedule_policy,
            cache,
            cache.cache_controller is not None,
            schedule.enable_priority_scheduling,
            schedule.schedule_low_priority_values_first,
        )

    def order(self, waiting: list[Req], running: Batch, processed_tokens: int) -> list[Req]:
        self._policy.calc_priority(waiting, running, processed_tokens)
        return waiting

    def chunk_limit(
        self, adder: Adder, req: Req, waiting: list[Req], processed_tokens: int
    ) -> int | None:
        room = adder.rem_chunk_tokens or 0
        return self._policy.shortest_prefill_chunk_limit(req, waiting, room, self._cache.page_size)

    def is_closed(self, adder: Adder) -> bool:
        return adder.budget_state() == AddReqResult.OTHER

    def defers_state_slots(self, adder: Adder) -> bool:
        return False

    def match(self, adder: Adder, req: Req) -> None:
        req.init_next_round_input(self._cache)
