"""Starts a recorded request no earlier, among the others, than the server did, and the turn of a
whole conversation only after the turn before it.
"""

from collections.abc import Sequence

from unified_cache.replay.request import Request
from unified_cache.replay.scheduler import Scheduler
from unified_cache.traces.trace import Record, Recorded

_ONE_BATCH_MILLISECONDS = 2


class Pacing:
    """Otherwise a turn could start before the one that it follows has left anything to hit."""

    def __init__(self, scheduler: Scheduler, records: Sequence[Record] = ()) -> None:
        self._scheduler = scheduler
        self._records = records
        self._next = 0
        self._last_start = 0.0
        self._in_flight: list[tuple[float, Request]] = []
        self._latest_turns: dict[int, Request] = {}

    def allows_next(self) -> bool:
        scheduler = self._scheduler
        settings = scheduler.engine.settings
        if scheduler.unfinished >= settings.max_running + settings.queued:
            return False
        if (conversation := self._next_conversation()) is not None:
            self._latest_turns = {
                name: turn for name, turn in self._latest_turns.items() if turn.remaining
            }
            return conversation not in self._latest_turns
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
        if (conversation := self._next_conversation()) is not None:
            self._latest_turns[conversation] = request
        self._next += 1

    def _next_times(self) -> Recorded | None:
        return self._records[self._next].recorded if self._next < len(self._records) else None

    def _next_conversation(self) -> int | None:
        return self._records[self._next].conversation if self._next < len(self._records) else None
