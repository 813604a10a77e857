"""Plays a workload against one cache."""

import statistics
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from operator import add
from time import process_time_ns
from types import SimpleNamespace

import torch
from sglang.srt.runtime_context import get_schedule

from unified_cache.core.history.misses import REASONS
from unified_cache.engine import patching
from unified_cache.engine.request import notes_of
from unified_cache.names import CHECKPOINT, RELEASE, RETAIN
from unified_cache.replay.engine import Engine, open_engine
from unified_cache.replay.outcome import Outcome, StoppedError, check_playable
from unified_cache.replay.scheduler import Request, Scheduler, StalledError
from unified_cache.replay.settings import Settings
from unified_cache.traces.trace import Asked, Record, Recorded, TraceError
from unified_cache.traces.workload import Workload

Text = tuple[Iterable[int], Iterable[int]]
"""A prompt and its output."""

_ONE_BATCH_MILLISECONDS = 2
"""Recorded requests that started this close together count as one batch."""


@dataclass
class Clock:
    """A replay's time. It is simulated, or else that of a recording's latest request."""

    seconds: float = 0


class Pacing:
    """Says when the next request of a trace may start, as its order on a server requires.

    Without this, a turn could start before the turn that it follows has left anything to hit.
    So a turn of a whole conversation waits until the turn before it has finished. A recorded
    request waits for those that had ended on the server when it started, and for the prefill of
    the others, unless it started in the same batch.

    For example, with A recorded from 0 to 50 ms, B from 10 to 90 and C from 60 on, B starts once A
    is prefilled, and C once A has finished.
    """

    def __init__(
        self, scheduler: Scheduler, records: Sequence[Record] = (), clock: Clock | None = None
    ) -> None:
        self._clock = clock or Clock()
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

    def next_fields(self) -> dict[str, object]:
        return fields_of(self._records[self._next]) if self._next < len(self._records) else {}

    def started(self, request: Request) -> None:
        if (times := self._next_times()) is not None:
            self._in_flight.append((times.end, request))
            self._last_start, self._clock.seconds = times.start, times.start / 1000
        if (conversation := self._next_conversation()) is not None:
            self._latest_turns[conversation] = request
        self._next += 1

    def _next_times(self) -> Recorded | None:
        return self._records[self._next].recorded if self._next < len(self._records) else None

    def _next_conversation(self) -> int | None:
        return self._records[self._next].conversation if self._next < len(self._records) else None


class _PacingWithQueue(Pacing):
    """A recording is played in the order of admission, so the replay's queue lacks those who had
    waited on the server meanwhile. This shows them to the cache, as that queue would.
    """

    def __init__(self, scheduler: Scheduler, workload: Workload, clock: Clock) -> None:
        super().__init__(scheduler, workload.records, clock)
        self._engine, self._workload = scheduler.engine, workload
        self._shown: set[int] = set()

    def started(self, request: Request) -> None:
        super().started(request)
        records, settings = self._workload.records, self._engine.settings
        latest, cache = records[request.number].recorded, self._engine.cache
        self._shown.discard(request.number)
        if not (latest and getattr(cache, "has_gate", False) and cache.contents.gate.looks_ahead):
            return
        end = min(request.number + settings.max_running + settings.queued, len(records))
        for number in range(request.number + 1, end):
            times = records[number].recorded
            if times and times.start - times.queued < latest.start and number not in self._shown:
                self._shown.add(number)
                prompt, output = self._workload.text(number)
                queued = Request(number, prompt, output, **fields_of(records[number]))
                cache.contents.admission.look_ahead(queued.req)


def play(
    workload: Workload,
    settings: Settings,
    *,
    warmup: int = 0,
    timed: bool = False,
    advance: Callable[[], object] = lambda: None,
) -> Outcome:
    """Keep as many requests in flight as the settings say, in the trace's order.

    A request that a server has recorded also waits for those that it came after there, and
    the turn of a whole conversation for the turn before it.
    The first `warmup` requests are played but not counted. `advance` is called once per request.
    Raises TraceError for a request that does not fit in the pools, and StoppedError if a server
    would have stopped.
    """
    check_playable(workload, settings, warmup)
    with playing(workload, settings, timed) as (engine, clock, tally):
        scheduler = Scheduler(engine, wrap=tally.wrap)
        pacing = _PacingWithQueue(scheduler, workload, clock)
        texts = tally.stopwatch.after(warmup, workload) if tally.stopwatch else workload
        try:
            for request, _ in admit_all(scheduler, texts, pacing):
                if request.number >= warmup:
                    tally.add(request)
                advance()
        except StalledError as error:
            raise does_not_fit(workload.records[error.request.number], settings) from None
        return tally.outcome(scheduler, [each.input_length for each in workload.records[warmup:]])


class Tally:
    """The figures of the requests that count."""

    def __init__(self, engine: Engine, timed: bool) -> None:
        self.stopwatch = Stopwatch() if timed else None
        self.wrap = self.stopwatch.wrap if self.stopwatch else None
        self._hits: list[int] = []
        self._misses = [0] * len(REASONS) if hasattr(engine.cache, "monitor") else None

    def add(self, request: Request) -> None:
        self._hits.append(request.hit or 0)
        if self._misses is not None:
            self._misses = list(map(add, self._misses, notes_of(request.req).misses or ()))

    def outcome(self, scheduler: Scheduler, prompts: Sequence[int]) -> Outcome:
        """If every request has finished, this also checks for leaks."""
        engine = scheduler.engine
        if not scheduler.unfinished:
            engine.link.finish()
            engine.check_idle()
        return Outcome(
            prompts,
            self._hits,
            cache_seconds=max(0, sum(self.stopwatch.calls)) / 1e9 if self.stopwatch else None,
            misses=dict(zip(REASONS, self._misses, strict=True)) if self._misses else None,
            mean_running=scheduler.decoded_tokens / max(scheduler.decode_steps, 1),
            storage=engine.cache.attachment.store.metrics.totals if engine.has_storage else None,
            most_running=scheduler.most_running,
        )


@contextmanager
def playing(
    workload: Workload, settings: Settings, timed: bool
) -> Iterator[tuple[Engine, Clock, Tally]]:
    """An engine whose hints last by the clock that comes with it."""
    environment, clock = {"UNIFIED_CACHE_RECORD": "", **settings.environment}, Clock()
    with (
        one_thread(),
        # Inference mode is a tenth faster, but would understate the cache's own time in torch.
        nullcontext() if timed else torch.inference_mode(),
        patching.replaced({"unified_cache.engine.ranks.monotonic": lambda: clock.seconds}),
        open_engine(replace(settings, context=workload.longest, environment=environment)) as engine,
    ):
        without_advice(engine)
        try:
            yield engine, clock, Tally(engine, timed)
        except AssertionError as error:
            if settings.backend is not None:
                raise
            raise StoppedError(f"stock's cache fails here, as would a server: {error}") from error


def fields_of(record: Record) -> dict[str, object]:
    """What a request brings besides its tokens, as fields of SGLang's `Req`."""
    asked = record.recorded.asked if record.recorded else Asked()
    fields: dict[str, object] = {"priority": asked.priority, "cache_salt": asked.tenant}
    if asked.priority is None and get_schedule().enable_priority_scheduling:
        is_low_first = get_schedule().schedule_low_priority_values_first
        fields["priority"] = sys.maxsize if is_low_first else -sys.maxsize  # last, as in a server
    payloads: dict[str, object] = {}
    if (seconds := asked.retain_seconds) is not None:
        payloads = {RETAIN: {"ttl_seconds": seconds}} if seconds else {RELEASE: {}}
    if asked.breakpoints:
        payloads[CHECKPOINT] = {"positions": list(asked.breakpoints)}
    if payloads:
        actions = [
            SimpleNamespace(action_type=kind, action_version="1", payload=payload)
            for kind, payload in payloads.items()
        ]
        fields["kv_hints"] = SimpleNamespace(actions=actions)
    return {name: value for name, value in fields.items() if value is not None}


def without_advice(engine: Engine) -> None:
    """Keep the cache from logging advice, which names flags that only a server has."""
    if (monitor := getattr(engine.cache, "monitor", None)) is not None:
        monitor.advice, monitor.holds.warns = None, False


def admit_all(
    scheduler: Scheduler, texts: Iterable[Text], pacing: Pacing, **fields: object
) -> Iterator[tuple[Request, int]]:
    """Keep the scheduler full until every request is done. Yield each, in order, and its hit."""
    texts = iter(texts)
    unreported: deque[Request] = deque()
    while True:
        while pacing.allows_next() and (text := next(texts, None)) is not None:
            prompt, output = text
            unreported.append(scheduler.submit(prompt, output, **pacing.next_fields() | fields))
            pacing.started(unreported[-1])
        if not scheduler.unfinished:
            return
        scheduler.step()
        while unreported and (hit := unreported[0].hit) is not None:
            yield unreported.popleft(), hit


def does_not_fit(record: Record, settings: Settings) -> TraceError:
    return TraceError(
        record.place,
        f"this request of {record.input_length:,} + {record.output_length:,} tokens does not fit in"
        f" {settings.describe_pools()}. Make the pools larger, or the chunks smaller.",
    )


class Stopwatch:
    """Takes the CPU time of each of the scheduler's calls to the cache, in nanoseconds."""

    def __init__(self) -> None:
        self.calls = array("q")
        self._own_cost = statistics.median_low(
            -process_time_ns() + process_time_ns() for _ in range(1001)
        )

    def wrap(self, _name: str, method: Callable[..., object]) -> Callable[..., object]:
        def timed(*args: object, **kwargs: object) -> object:
            start = process_time_ns()
            result = method(*args, **kwargs)
            spent = process_time_ns() - start
            self.calls.append(spent - self._own_cost)
            return result

        return timed

    def after(self, warmup: int, texts: Iterable[Text]) -> Iterator[Text]:
        """Yield the texts, and discard the times so far when the warm-up ends."""
        for number, text in enumerate(texts):
            if number == warmup:
                del self.calls[:]
            yield text


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread. On small tensors, more only spin and count as CPU time."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
