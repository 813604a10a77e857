"""Replays of one workload, several at a time."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace

from unified_cache.plan.result import Trial
from unified_cache.plan.splits import Split
from unified_cache.replay.outcome import ceiling
from unified_cache.replay.playback import play
from unified_cache.replay.settings import STATES_PER_REQUEST, Settings
from unified_cache.traces.workload import Workload

Job = tuple[Settings, Split]
"""A cache, and the pools to give it."""

_inherited: tuple[Workload, int]


class Replays:
    """Plays each job once, however often it is asked for."""

    def __init__(
        self, workers: ProcessPoolExecutor, ample: Split, done: Callable[[Job, Trial], object]
    ) -> None:
        self._workers, self._ample, self._done = workers, ample, done
        self._trials: dict[tuple[str | None, Split], Trial] = {}

    def run(self, jobs: Sequence[Job]) -> list[Trial]:
        keyed = {(cache.backend, split): (cache, split) for cache, split in jobs}
        new = {key: job for key, job in keyed.items() if key not in self._trials}
        try:
            results = self._workers.map(_play, [self._settings(*job) for job in new.values()])
            for (key, job), result in zip(new.items(), results, strict=True):
                self._trials[key] = Trial(job[1], *result)
                self._done(job, self._trials[key])
        except BrokenProcessPool:
            raise ValueError(
                "a replay was killed, probably for want of memory. Lower --jobs or --requests."
            ) from None
        return [self._trials[cache.backend, split] for cache, split in jobs]

    def _settings(self, cache: Settings, split: Split) -> Settings:
        # Slots that the trace can never fill would only take this machine's memory.
        tokens, window_tokens, states = map(min, split[:3], self._ample[:3])
        running = cache.max_running
        if cache.has_state:  # as a server lowers it
            running = max(1, min(running, states // STATES_PER_REQUEST))
        return replace(
            cache,
            tokens=max(tokens, cache.page),
            window_tokens=max(window_tokens, cache.page),
            states=max(states, 1),
            max_running=running,
        )


@contextmanager
def open_replays(
    workload: Workload,
    serving: Settings,
    warmup: int,
    processes: int,
    done: Callable[[Job, Trial], object],
) -> Iterator[Replays]:
    """The workers are forked, so SGLang is imported and the trace is read only once."""
    gc.freeze()
    before = set(multiprocessing.active_children())
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, fork, _start_worker, (workload, warmup)) as workers:
        try:
            yield Replays(workers, _ample(workload, serving), done)
        except BaseException:
            for worker in set(multiprocessing.active_children()) - before:
                worker.kill()
            raise


def _ample(workload: Workload, serving: Settings) -> Split:
    """Pools in which nothing is ever evicted."""
    lengths = [record.input_length + record.output_length for record in workload.records]
    outputs = sum(record.output_length for record in workload.records)
    distinct = ceiling(workload, serving.page).computed + outputs + len(lengths) * serving.page
    tokens = 2 * distinct + serving.max_running * (max(lengths) + 4 * serving.page)
    requests = len(lengths) + serving.max_running
    return Split(tokens, tokens, sum(lengths) // serving.chunk + 2 * STATES_PER_REQUEST * requests)


def _start_worker(workload: Workload, warmup: int) -> None:
    global _inherited
    _inherited = workload, warmup
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def _play(settings: Settings) -> tuple[float | None, Mapping[str, int] | None, str | None]:
    workload, warmup = _inherited
    try:
        outcome = play(workload, settings, warmup=warmup)
    except ValueError as error:  # the pools are too small
        return None, None, str(error)
    return outcome.hit_rate, outcome.misses, None
