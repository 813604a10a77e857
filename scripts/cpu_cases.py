"""The traffic that benchmark_cpu.py plays, and its measurements, each in a process of its own."""

import gc
import multiprocessing
import random
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from operator import sub
from pathlib import Path
from statistics import median
from threading import BrokenBarrierError
from time import process_time_ns
from typing import TYPE_CHECKING, Any, TypeVar

from turns import Turns
from unified_cache.names import BACKEND
from unified_cache.replay.outcome import check_playable
from unified_cache.replay.settings import Settings
from unified_cache.sizing.rule import Sizes
from unified_cache.traces.workload import Workload

if TYPE_CHECKING:
    from unified_cache.replay.playback import Text
    from unified_cache.replay.scheduler import Scheduler

HYBRID = "swa+mamba"
_OUTPUT = 64
_GROWTH_SAMPLES = 200
_TURNS = 64
_ROUNDS, _COLD = 64, 32_768
_BUSY, _BUSY_POOLS = 256, 4
_FORK = multiprocessing.get_context("fork")

_Text = tuple["array[int]", "array[int]"]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Case:
    name: str
    settings: Settings
    texts: Callable[[], Iterable[_Text]]
    requests: int
    warmup: int


def trace_case(name: str, workload: Workload, warmup: int, shape: str) -> Case:
    settings = Settings(
        shape=shape, tokens=2_000_000, window_tokens=400_000, states=488, context=workload.longest
    )
    check_playable(workload, settings, warmup)
    return Case(f"{name} {shape}", settings, workload.__iter__, len(workload), warmup)


def line_case(case: Case, memory: int, flags: Sequence[str], concurrency: int) -> Case:
    """The same trace in what the flag alone makes of a launch line."""
    from unified_cache.launch.serving import serving

    settings = serving(flags, memory, concurrency, BACKEND).settings
    model = Path(flags[flags.index("--model-path") + 1]).name
    name = f"{case.name.split()[0]}, {model}, page {settings.page}"
    return replace(case, name=name, settings=replace(settings, context=case.settings.context))


def busy_case(case: Case) -> Case:
    """The same trace with hundreds of requests running and as many waiting, in pools to match."""
    pools = {name: _BUSY_POOLS * getattr(case.settings, name) for name in Sizes._fields}
    settings = replace(case.settings, max_running=_BUSY, queued=_BUSY, **pools)
    return replace(case, name=f"{case.name}, busy", settings=settings)


def _unrelated(length: int, count: int) -> Iterator[_Text]:
    for number in range(count):
        yield array("q", [2 * number]) * length, array("q", [2 * number + 1]) * _OUTPUT


def _conversation(length: int, count: int) -> Iterator[_Text]:
    history = array("q")
    for question, answer in _unrelated(length, count):
        yield history + question, answer
        history += question + answer


_SHORT = Settings(tokens=1_000_000, context=512 + _OUTPUT)
_ALONE = Settings(shape=HYBRID, max_running=1, tokens=300_000, window=128, context=140_000)
_LONG = replace(_ALONE, window_tokens=30_000, states=73)
_DEEP = replace(_ALONE, window_tokens=300_000, states=2343)
BUILT_IN = (
    Case("short prompts", _SHORT, partial(_unrelated, 512, 3000), 3000, 2000),
    Case("128k prompt", _LONG, partial(_unrelated, 1 << 17, 14), 14, 4),
    Case("1000th turn", _DEEP, partial(_conversation, 64, 1000), 1000, 950),
)


def _workers(count: int, **options: Any) -> ProcessPoolExecutor:
    """No measurement inherits another's heap, and SGLang is imported only once."""
    warnings.simplefilter("ignore")  # about the missing GPU
    from unified_cache.replay import playback  # noqa: F401

    gc.freeze()
    return ProcessPoolExecutor(count, _FORK, **options)


def in_fork(measure: Callable[..., _Result], *args: Any) -> _Result:
    with _workers(1) as worker:
        return worker.submit(measure, *args).result()


def time_in_turns(case: Case, sides: Sequence[Settings], metrics: bool) -> "list[array[int]]":
    """For each side, the nanoseconds of each call to the cache after the warm-up."""
    with _workers(len(sides), initializer=Turns(len(sides), _FORK).join) as workers:
        jobs = [workers.submit(_time_calls, case, side, metrics) for side in sides]
    for job in jobs:
        if (error := job.exception()) and not isinstance(error, BrokenBarrierError):
            raise error  # the cause, rather than what it did to the other side
    return [job.result() for job in jobs]


def _feed(scheduler: "Scheduler", texts: "Iterable[Text]", **fields: object) -> None:
    from unified_cache.replay.playback import Pacing, admit_all, without_advice

    without_advice(scheduler.engine)
    for _ in admit_all(scheduler, texts, Pacing(scheduler), **fields):
        pass


def _time_calls(case: Case, settings: Settings, metrics: bool) -> "array[int]":
    from sglang.srt.runtime_context import get_parallel

    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import Stopwatch, one_thread
    from unified_cache.replay.scheduler import Scheduler

    stopwatch = Stopwatch()
    with Turns.joined as turns, one_thread(), open_engine(settings) as engine:
        if metrics:
            with get_parallel().override(tp_rank=0, pp_rank=0):  # the metrics' labels
                engine.cache.init_metrics_collector()
        scheduler = Scheduler(engine, wrap=stopwatch.wrap)
        gc.freeze()  # as a server does once it has started
        texts = turns.pace(case.texts(), max(case.requests // _TURNS, 1))
        _feed(scheduler, stopwatch.after(case.warmup, texts))
        engine.check_idle()
    return stopwatch.calls


def time_among_leaves(count: int, settings: Settings) -> dict[str, float]:
    """The median nanoseconds of a match, and of evicting one leaf for each pool."""
    from leaves import ONE_LEAF, Leaves, pools_for
    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import Stopwatch, one_thread
    from unified_cache.replay.scheduler import intercept

    stopwatch, rng = Stopwatch(), random.Random(0)
    times: dict[str, list[int]] = {"match": []}
    with one_thread(), open_engine(replace(settings, **pools_for(count))) as engine:
        leaves, cache = Leaves(engine), intercept(engine.cache, stopwatch.wrap)
        for pool in ONE_LEAF:
            for _ in range(_GROWTH_SAMPLES):
                leaves.match(cache, rng.randrange(count // 2))
                times["match"].append(stopwatch.calls[-1])
                leaves.evict(cache, pool)
                times.setdefault(f"evict {pool}", []).append(stopwatch.calls[-1])
                leaves.refill()
    return {name: median(samples) for name, samples in times.items()}


def time_queue(waiting: int, is_busy: bool, settings: Settings) -> float:
    """The mean nanoseconds that one round spends on a queue of cold prompts, while the cache is
    thrashing and its memory pinned. If `is_busy`, a short request arrives and passes in each.
    """
    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import Stopwatch, one_thread, without_advice
    from unified_cache.replay.release import release
    from unified_cache.replay.scheduler import Scheduler

    stopwatch = Stopwatch()

    def wrap(name: str, method: Callable[..., object]) -> Callable[..., object]:
        return stopwatch.wrap(name, method) if name == "judge" else method

    settings = replace(settings, tokens=1 << 17, context=1 << 17, max_running=64)
    with one_thread(), open_engine(settings) as engine:
        without_advice(engine)
        scheduler = Scheduler(engine, wrap=wrap)
        for _ in range(4):
            scheduler.run()
            release().evict(engine.cache, settings.tokens, 0, 0)
            scheduler.submit([-1] * 100_000, [-2] * 64)
        while not scheduler.running:
            scheduler.prefill()
        for prompt, output in _unrelated(_COLD, waiting):
            scheduler.submit(prompt, output)
        scheduler.prefill()
        scheduler._order = stopwatch.wrap("", scheduler._order)  # type: ignore[method-assign,assignment]
        del stopwatch.calls[:]
        for number in range(_ROUNDS):
            if is_busy:
                scheduler.submit([-3 - number], [-2])
            scheduler.prefill()
    return sum(stopwatch.calls) / _ROUNDS


def longest_pause(prompts: int, settings: Settings) -> int:
    """The nanoseconds of the longest garbage collection, while so many short prompts are cached."""
    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import one_thread
    from unified_cache.replay.scheduler import Scheduler

    stamps = array("q")  # at each collection's start and end
    tokens, states = 128 * prompts + 65_536, prompts + 512
    settings = replace(settings, tokens=tokens, states=states, max_running=64, context=256)
    with one_thread(), open_engine(settings) as engine:
        scheduler = Scheduler(engine)
        gc.freeze()  # as a server does once it has started
        gc.callbacks.append(lambda *_: stamps.append(process_time_ns()))
        _feed(scheduler, ((prompt, output[:2]) for prompt, output in _unrelated(100, prompts)))
        gc.collect()  # a server that runs for long cannot avoid a full one
        gc.callbacks.pop()
    return max(map(sub, stamps[1::2], stamps[::2]), default=0)


def weigh_passes(case: Case, settings: Settings, passes: int) -> list[tuple[int, int, int]]:
    """After each pass: the cached tokens, and the bytes of host memory and of slot tensors."""
    import torch

    from footprint import footprint
    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import one_thread
    from unified_cache.replay.scheduler import Scheduler

    rows = []
    with one_thread(), torch.inference_mode(), open_engine(settings) as engine:
        scheduler, empty = Scheduler(engine), footprint(engine)
        for number in range(passes):
            _feed(scheduler, case.texts(), cache_salt=f"pass {number}")
            now = footprint(engine)
            rows.append((engine.used().full, now.host, now.tensors - empty.tensors))
    return rows
