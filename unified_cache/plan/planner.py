"""From a trace, a model and an amount of memory to a plan."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import fmean

import sglang

from unified_cache.plan import search
from unified_cache.plan.launch import Launch
from unified_cache.plan.model import read_costs
from unified_cache.plan.replays import Job, Replays, open_replays
from unified_cache.plan.result import Plan, Point, Trial
from unified_cache.plan.splits import Costs, Split, Splitter
from unified_cache.replay.outcome import ceiling
from unified_cache.replay.policies import resolve_policy
from unified_cache.replay.settings import STATES_PER_REQUEST, Settings
from unified_cache.traces.workload import Workload

_CURVE = (0.5, 1, 2, 4)
"""Multiples of the memory."""
_CAUTION = 1.25
_STOCK_COST = 2
"""A replay of stock's cache, in replays of ours. It misses more, and so has more to prefill."""


@dataclass(frozen=True, kw_only=True)
class Question:
    trace: str
    workload: Workload
    warmup: int
    longest: int
    """Prompt and output. It may lie beyond the part of the trace that is played."""
    launch: Launch
    memory: int
    serving: Settings
    """Its shape and its pools are ignored."""
    curve: bool
    processes: int
    deadline: float
    """By `time.monotonic`."""
    notes: Sequence[str] = ()


def make_plan(question: Question, done: Callable[[Job, Trial], object]) -> Plan:
    """`done` is told of each replay. Raises ValueError if the question has no answer."""
    workload, memory = question.workload, question.memory
    costs = read_costs(question.launch)
    ours = replace(question.serving, shape=costs.shape, window=costs.window)
    stock = replace(ours, backend=None)
    resolve_policy(ours)
    splitter = Splitter(costs, ours, question.longest)
    with open_replays(workload, ours, question.warmup, question.processes, done) as replays:
        splits, notes = _search(question, splitter, replays, ours)
        candidates = replays.run([(ours, split) for split in splits])
        if (best := candidates[0]).failure:
            raise ValueError(f"no split of this memory serves the trace. {best.failure}")
        mix = search.mix_of(best.split)
        sizes = [int(memory * times) for times in _CURVE if question.curve]
        sizes = [size for size in sizes if size >= splitter.least_memory]
        jobs = [(stock, splitter.default(memory)), (stock, best.split)]
        for size in sizes:
            split = best.split if size == memory else splitter.split(size, mix)
            jobs += [(ours, split), (stock, splitter.default(size))]
        at_default, at_best, *curve = replays.run(jobs)
    limit = ceiling(workload, ours.page, question.warmup)
    return Plan(
        trace=question.trace,
        launch=question.launch,
        costs=costs,
        memory=memory,
        serving=ours,
        versions={"sglang": sglang.__version__, "unified-cache": version("sglang-unified-cache")},
        requests=len(limit.prompts),
        warmup=question.warmup,
        prompt_tokens=sum(limit.prompts),
        ceiling=limit.hit_rate,
        best=best,
        stock_at_best=at_best,
        stock_at_default=at_default,
        candidates=candidates,
        curve=list(map(Point, sizes, curve[::2], curve[1::2])),
        notes=[*question.notes, *notes, *_cautions(question, costs, candidates)],
    )


def _search(
    question: Question, splitter: Splitter, replays: Replays, ours: Settings
) -> tuple[list[Split], list[str]]:
    """The splits that were tried, the best first, and notes."""

    def score(splits: Sequence[Split]) -> list[float]:
        trials = replays.run([(ours, split) for split in splits])
        return [-1 if trial.hit_rate is None else trial.hit_rate for trial in trials]

    def waves(jobs: int) -> int:
        return -(-jobs // question.processes)

    length = fmean(each.input_length + each.output_length for each in question.workload.records)
    starts = [*search.USUAL, search.suited_to(length, ours.window + ours.page)]
    start, notes = time.monotonic(), []
    climb = search.Search(splitter, question.memory, starts, score)
    per_wave = (time.monotonic() - start) / waves(len(climb.rates))
    points = (len(_CURVE) - 1) * question.curve
    to_come = waves(search.SPLITS_PER_ROUND) + waves(points + _STOCK_COST * (2 + points))
    for _ in range(search.ROUNDS):
        if time.monotonic() + _CAUTION * per_wave * to_come > question.deadline:
            notes.append("The search was cut short for time. Raise --minutes to try more splits.")
            break
        if not climb.refine():
            break
    return sorted(climb.rates, key=lambda split: -climb.rates[split]), notes


def _cautions(question: Question, costs: Costs, candidates: Sequence[Trial]) -> list[str]:
    notes = []
    if costs.shape == "full":
        notes.append("SGLang gives this model one pool, so there is nothing to split.")
    elif len(candidates) > 1 and len({trial.hit_rate for trial in candidates}) == 1:
        notes.append("Every split did equally well. The trace may be too short to fill the pools.")
    if states := candidates[0].split.states:
        notes.append(
            f"With {states:,} states SGLang runs at most {states // STATES_PER_REQUEST:,} requests"
            " at once. If you need more, plan with a higher --concurrency."
        )
    if question.longest > costs.context:
        notes.append(
            f"The longest request has {question.longest:,} tokens, but the model's context is"
            f" {costs.context:,}. It was planned for all the same."
        )
    return notes
