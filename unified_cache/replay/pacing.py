"""Starts a recorded request no earlier, among the others, than the server did."""

from collections.abc import Sequence

from unified_cache.replay.request import Request
from unified_cache.replay.scheduler import Scheduler
from unified_cache.traces.trace import Recorded

_ONE_BATCH_MILLISECONDS = 2


class Pacing:
    """Otherwise a turn could start before the one that it follows has left anything to hit."""

    def __init__(self, scheduler: Scheduler, recorded: Sequence[Recorded | None] = ()) -> None:
        self._scheduler = scheduler
        self._recorded = recorded
        self._next = 0
        self._last_start = 0.0
        self._in_flight: list[tuple[float, Request]] = []

    def allows_next(self) -> bool:
        scheduler = self._scheduler
        settings = scheduler.engine.settings
        if scheduler.unfinished >= settings.max_running + settings.queued:
            return False
        if (times := self._next_times()) is None:
            return True
        self._in_flight = [(end, each) for end, each in self._in_flight if each.remaining]
        if any(end <= times.start for end, _ in self._in_flight):
            return False
        same_batch = times.start - self._last_start < _ONE_BATCH_MILLISECONDS
        return same_batch or not (scheduler.waiting or scheduler.chunked)

    def started(self, request: Request) -> None:
        if (times := self._next_times()) is not None:
            self._in_flight.append((times.end, request))
            self._last_start = times.start
        self._next += 1

    def _next_times(self) -> Recorded | None:
        return self._recorded[self._next] if self._next < len(self._recorded) else None
