"""Replays launch lines on one workload, several at a time."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from unified_cache.launch.line import Line
from unified_cache.launch.serving import serving
from unified_cache.names import BACKEND
from unified_cache.plan.search import Split
from unified_cache.replay.outcome import StoppedError, ceiling
from unified_cache.replay.playback import play
from unified_cache.replay.settings import STATES_PER_REQUEST, Settings
from unified_cache.sizing.rule import Sizes
from unified_cache.traces.workload import Workload

J = TypeVar("J")
R = TypeVar("R")

CACHE_FLAG = "--radix-cache-backend"
LIMIT_FLAG = "--max-running-requests"


class Candidate(NamedTuple):
    """A launch line to replay, with this cache or with stock's."""

    line: Line
    is_ours: bool
    memory: int
    limit: int | None = None
    """The running limit that was added to the line, in each replica."""

    @property
    def cache(self) -> str:
        return BACKEND if self.is_ours else "stock"


class Trial(NamedTuple):
    """A candidate, replayed. It has a hit rate, or else why it cannot serve the trace."""

    candidate: Candidate
    split: Split = Split(0)
    """As SGLang has sized the pools. On shared memory the sizes are only nominal."""
    room: int = 0
    """How many requests the server can run at once."""
    is_shared: bool = False
    hit_rate: float | None = None
    computed: int = 0
    """Prompt tokens that were not hits."""
    misses: Mapping[str, int] | None = None
    """The `computed` tokens, by why they missed. None for stock's cache."""
    mean_running: float = 0
    most_running: int = 0
    failure: str | None = None
    has_stopped: bool = False
    """The failure is one that would have stopped the server."""

    @property
    def shown(self) -> str:
        if self.hit_rate is None:
            return "stopped" if self.has_stopped else "too small"
        return f"{self.hit_rate:.1%}"


def with_cache(line: Line, is_ours: bool) -> Line:
    if is_ours and (CACHE_FLAG, BACKEND) in line.groups():
        return line
    return line.plus(CACHE_FLAG, BACKEND) if is_ours else line.without(CACHE_FLAG)


class Traffic(NamedTuple):
    workload: Workload
    warmup: int
    concurrency: int


_inherited: Traffic
"""Set in each worker process."""


class Replays:
    """Plays each candidate once, however often it is asked for."""

    def __init__(self, workers: ProcessPoolExecutor, done: Callable[[Trial], object]) -> None:
        self._workers, self._done = workers, done
        self._trials: dict[Candidate, Trial] = {}

    def run(self, candidates: Sequence[Candidate]) -> list[Trial]:
        new = [each for each in dict.fromkeys(candidates) if each not in self._trials]
        for trial in self._results(_play, new):
            self._trials[trial.candidate] = trial
            self._done(trial)
        return [self._trials[each] for each in candidates]

    def map(self, play: Callable[[J, Workload, int], R], jobs: Sequence[J]) -> Iterator[R]:
        """Have the workers call `play` with each job, the workload and the warm-up."""
        return self._results(partial(_with_traffic, play), jobs)

    def _results(self, work: Callable[[J], R], jobs: Sequence[J]) -> Iterator[R]:
        try:
            yield from self._workers.map(work, jobs)
        except BrokenProcessPool:
            raise ValueError(
                "a replay was killed, probably for want of memory. Lower --jobs or --requests."
            ) from None


def _with_traffic(play: Callable[[J, Workload, int], R], job: J) -> R:
    return play(job, _inherited.workload, _inherited.warmup)


@contextmanager
def open_replays(
    traffic: Traffic, processes: int, done: Callable[[Trial], object]
) -> Iterator[Replays]:
    """The workers are forked, so SGLang is imported and the trace is read only once."""
    gc.freeze()
    before = set(multiprocessing.active_children())
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, fork, _start_worker, (traffic,)) as workers:
        try:
            yield Replays(workers, done)
        except BaseException:
            for worker in set(multiprocessing.active_children()) - before:
                worker.kill()
            raise


def _start_worker(traffic: Traffic) -> None:
    global _inherited
    _inherited = traffic
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _play(candidate: Candidate) -> Trial:
    (workload, warmup, concurrency), trial = _inherited, Trial(candidate)
    cache = BACKEND if candidate.is_ours else None
    try:
        settings, pools, *_ = serving(candidate.line.flags, candidate.memory, concurrency, cache)
        tokens, window_tokens, states = pools.sizes
        split = Split(tokens, window_tokens, states, round(window_tokens / max(tokens, 1), 6))
        trial = trial._replace(split=split, room=pools.room, is_shared=pools.is_shared)
        outcome = play(workload, _without_waste(settings, workload), warmup=warmup)
    except ValueError as error:  # the pools are too small
        return trial._replace(failure=str(error), has_stopped=isinstance(error, StoppedError))
    return trial._replace(
        hit_rate=outcome.hit_rate,
        computed=outcome.computed,
        misses=outcome.misses,
        mean_running=outcome.mean_running or 0,
        most_running=outcome.most_running or 0,
    )


def _without_waste(settings: Settings, workload: Workload) -> Settings:
    """Cut the pools to what the trace can fill. That saves memory here, and changes no hit."""
    sizes, ample = (
        Sizes(settings.tokens, settings.window_tokens, settings.states),
        _ample(workload, settings),
    )
    if not settings.shared:
        sizes = Sizes(*map(min, sizes, ample))
    elif (cost := settings.slot_bytes) is not None:
        sizes = min(sizes, ample, key=lambda each: each.bytes_at(cost))
    return replace(settings, **sizes._asdict())


def _ample(workload: Workload, serving: Settings) -> Sizes:
    """Pools in which nothing is ever evicted."""
    lengths = [record.input_length + record.output_length for record in workload.records]
    outputs = sum(record.output_length for record in workload.records)
    distinct = ceiling(workload, serving.page).computed + outputs + len(lengths) * serving.page
    tokens = 2 * distinct + serving.max_running * (max(lengths) + 4 * serving.page)
    requests = len(lengths) + serving.max_running
    return Sizes(tokens, tokens, sum(lengths) // serving.chunk + 2 * STATES_PER_REQUEST * requests)
