"""Plays a workload against one cache."""

import statistics
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from operator import add
from time import process_time_ns

import torch

from unified_cache.core.history.misses import REASONS
from unified_cache.engine.request import notes_of
from unified_cache.replay.engine import Engine, open_engine
from unified_cache.replay.outcome import Outcome, StoppedError, check_playable
from unified_cache.replay.scheduler import Request, Scheduler, StalledError
from unified_cache.replay.settings import Settings
from unified_cache.traces.trace import Record, Recorded, TraceError
from unified_cache.traces.workload import Workload

Text = tuple[Iterable[int], Iterable[int]]
"""A prompt and its output."""

_ONE_BATCH_MILLISECONDS = 2
"""Recorded requests that started this close together count as one batch."""


class Pacing:
    """Says when the next request of a trace may start, as its order on a server requires.

    Without this, a turn could start before the turn that it follows has left anything to hit.
    So a turn of a whole conversation waits until the turn before it has finished. A recorded
    request waits for those that had ended on the server when it started, and for the prefill of
    the others, unless it started in the same batch.

    For example, with A recorded from 0 to 50 ms, B from 10 to 90 and C from 60 on, B starts once A
    is prefilled, and C once A has finished.
    """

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
    stopwatch = Stopwatch()
    hits: list[int] = []
    misses = [0] * len(REASONS)
    environment = {"UNIFIED_CACHE_RECORD": "", **settings.environment}
    with (
        one_thread(),
        # Inference mode is a tenth faster, but would understate the cache's own time in torch.
        nullcontext() if timed else torch.inference_mode(),
        open_engine(replace(settings, context=workload.longest, environment=environment)) as engine,
    ):
        scheduler = Scheduler(engine, wrap=stopwatch.wrap if timed else None)
        explains = hasattr(engine.cache, "monitor")
        without_advice(engine)
        pacing = Pacing(scheduler, workload.records)
        try:
            for request, hit in admit_all(scheduler, stopwatch.after(warmup, workload), pacing):
                if explains and len(hits) >= warmup:
                    misses = list(map(add, misses, notes_of(request.req).misses or ()))
                hits.append(hit)
                advance()
            engine.link.finish()
            engine.check_idle()
        except StalledError as error:
            raise _does_not_fit(workload, settings, error.request) from None
        except AssertionError as error:
            if settings.backend is not None:
                raise
            raise StoppedError(f"stock's cache fails here, as would a server: {error}") from error
        stored = engine.cache.attachment.store.metrics.totals if engine.has_storage else None
    seconds = max(0, sum(stopwatch.calls)) / 1e9 if timed else None
    reasons = dict(zip(REASONS, misses, strict=True)) if explains else None
    running = scheduler.decoded_tokens / max(scheduler.decode_steps, 1)
    outcome = Outcome.of(workload, hits, warmup, seconds)
    most = scheduler.most_running
    return replace(outcome, misses=reasons, mean_running=running, most_running=most, storage=stored)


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
            unreported.append(scheduler.submit(prompt, output, **fields))
            pacing.started(unreported[-1])
        if not scheduler.unfinished:
            return
        scheduler.step()
        while unreported and (hit := unreported[0].hit) is not None:
            yield unreported.popleft(), hit


def _does_not_fit(workload: Workload, settings: Settings, request: Request) -> TraceError:
    return TraceError(
        workload.records[request.number].place,
        f"this request of {len(request.prompt):,} + {len(request.output):,} tokens does not fit in"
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
