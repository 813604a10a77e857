"""From a trace, a launch line and an amount of memory to a plan."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import fmean

import sglang

from unified_cache.engine import patching
from unified_cache.launch.facts import Facts
from unified_cache.launch.line import Line, RefusedError
from unified_cache.launch.pool_sizes import server_pools
from unified_cache.launch.serving import differences
from unified_cache.names import BACKEND
from unified_cache.plan import search
from unified_cache.plan.capacity import Capacity, Demand, Run, Search
from unified_cache.plan.result import Plan, Point, Row
from unified_cache.plan.search import SIZE_FLAGS, Mix, Split, Splitter
from unified_cache.plan.trials import (
    LIMIT_FLAG,
    Candidate,
    Replays,
    Traffic,
    Trial,
    open_replays,
    with_cache,
)
from unified_cache.plan.verdict import Kept, best_of, judge
from unified_cache.replay.outcome import ceiling
from unified_cache.sizing.budget import CHUNKS_IN_FLIGHT
from unified_cache.sizing.rule import ServerPools
from unified_cache.sizing.sharing import SHARED_FLAG, SHARING_VARIABLE

_CURVE = (0.5, 1, 2, 4)
"""The multiples of the memory at which the report's curve is played."""
_CAUTION = 1.25
"""The search stops if the remaining replays, slower by this factor, would miss the deadline."""
_STOCK_COST = 2
"""How many times longer a replay of stock takes. It misses more, and so has more to prefill."""


@dataclass(frozen=True, kw_only=True)
class Question:
    trace: str
    traffic: Traffic
    names_concurrency: bool
    """Whether the operator gave the traffic's concurrency, and so allows a limit that low."""
    longest: int
    """The most prompt and output tokens of any request that was read, played or not."""
    line: Line
    facts: Facts
    memory: int
    curve: bool
    processes: int
    deadline: float
    """By `time.monotonic`."""
    notes: Sequence[str] = ()
    demand: Demand | None = None
    """None if there are no step times, and so no answer about load."""


def make_plan(
    question: Question,
    done: Callable[[Trial], object],
    timed: Callable[[Candidate, Run], object] = lambda *_: None,
) -> Plan:
    """Search for the best fixed split, and then compare it with the other ways to use the memory.

    Those are the line as given, and each cache with its default sizes and on shared memory.
    `done` is called after each replay, and `timed` after each on a simulated clock. Raises
    ValueError if the question has no answer.
    """
    facts, traffic = question.facts, question.traffic
    if facts.policy is None:
        raise ValueError(
            "this line has no prefix cache, so nothing can hit. Remove --disable-radix-cache, or"
            " the flag for which SGLang sets it."
        )
    unplayed = differences(question.line.flags, question.longest)
    lines = _Lines(question)
    with open_replays(traffic, question.processes, done) as replays:
        capacity = _capacity(question, lines, replays, timed)
        candidates, notes = _search(question, lines, replays)
        if (best := candidates[0]).failure:
            raise ValueError(f"no split of this memory serves the trace. {best.failure}")
        own = replays.run([*lines.unsized(is_ours=True).values(), best.candidate])
        wanted = lines.to_compare(best, min(best.room, best_of(own).room))
        mix = search.mix_of(best.split)
        sizes = [int(question.memory * times) for times in _CURVE if question.curve]
        sizes = [size for size in sizes if size >= lines.least_memory]
        jobs = []
        for size in sizes:
            ours = best.candidate if size == question.memory else lines.scaled(mix, size)
            jobs += [ours, Candidate(with_cache(lines.plain, False), False, size)]
        trials = replays.run([*wanted.values(), lines.given, *jobs])
    rows = [Row(name, trial) for (_, name), trial in zip(wanted, trials, strict=False)]
    given, *curve = trials[len(rows) :]
    if all(row.trial is not given for row in rows):
        rows.append(Row("as given", given))
    notes = [*question.notes, *notes, *_cautions(question, candidates), *_stops(rows), *unplayed]
    limit = ceiling(traffic.workload, facts.page, traffic.warmup)
    return Plan(
        trace=question.trace,
        facts=facts,
        memory=question.memory,
        concurrency=traffic.concurrency,
        versions={"sglang": sglang.__version__, "unified-cache": version("sglang-unified-cache")},
        requests=len(limit.prompts),
        warmup=traffic.warmup,
        prompt_tokens=sum(limit.prompts),
        ceiling=limit.hit_rate,
        verdict=judge(given, [row.trial for row in rows], lines.kept),
        capacity=capacity,
        given=given,
        rows=rows,
        candidates=candidates,
        curve=list(map(Point, sizes, curve[::2], curve[1::2])),
        notes=[note[0].upper() + note[1:] for note in notes],
    )


class _Lines:
    """The launch lines to try. They differ only in the cache and in how memory is divided."""

    def __init__(self, question: Question) -> None:
        self._facts, self._memory = facts, memory = question.facts, question.memory
        self._concurrency = concurrency = question.traffic.concurrency
        settled = _spelled_out(question.line, facts)
        is_ours = facts.given.radix_cache_backend == BACKEND
        self.given = Candidate(with_cache(settled, is_ours), is_ours, memory)
        self.plain = settled.without(*SIZE_FLAGS, SHARED_FLAG)
        self.kept = self._kept(question)
        running = room = min(concurrency, facts.most_running or sys.maxsize)
        self.default_mix = search.USUAL[0]
        # If the default sizes would not start, another split still may.
        with patching.environment({SHARING_VARIABLE: "0"}):
            separate = _pools_of(Candidate(self.plain, True, memory))
        if separate:
            (tokens, window_tokens, states), _, room, _ = separate
            self.default_mix = Mix(window_tokens / tokens, states / tokens)
        default = _pools_of(Candidate(self.plain, True, memory))
        self._shares_by_default = default is not None and default.is_shared
        self.splitter = _roomiest_splitter(question, running, self.kept.room, room)
        self.least_memory = self.splitter.least_memory

    def _kept(self, question: Question) -> Kept:
        """As many running requests as the given line allows.

        --concurrency lowers that, unless the line has a --max-running-requests of its own.
        """
        if (pools := _pools_of(self.given)) is None:
            return Kept()
        may_lower = question.names_concurrency and self._facts.given.max_running_requests is None
        most = self._concurrency if may_lower else sys.maxsize
        return Kept(min(pools.rows, most), min(pools.room, most))

    def fixed(self, split: Split, memory: int) -> Candidate:
        """The line for a split. If SGLang finds room for fewer FULL tokens, it asks for those."""

        def candidate(split: Split) -> Candidate:
            sizes = split.flags(self._facts.attention_replicas)
            return Candidate(with_cache(self.plain, True).plus(*sizes), True, memory)

        if (pools := _pools_of(candidate(split))) is None:
            return candidate(split)  # its replay will fail, and say why
        return candidate(split._replace(tokens=pools.sizes.tokens))

    def scaled(self, mix: Mix, memory: int) -> Candidate:
        return self.fixed(self.splitter.split(memory, mix), memory)

    def unsized(self, is_ours: bool) -> dict[str, Candidate]:
        """The lines that name no sizes: the cache's default, and shared memory."""
        lines = {"default": self.plain}
        if is_ours and self._shares_by_default:
            lines["shared"] = self.plain
        elif self._facts.may_share or self._facts.is_shared:
            lines["shared"] = self.plain.plus(SHARED_FLAG)
        return {
            name: Candidate(with_cache(line, is_ours), is_ours, self._memory)
            for name, line in lines.items()
        }

    def to_compare(self, planned: Trial, limit: int) -> dict[tuple[bool, str], Candidate]:
        """The lines to compare, by cache and name of the row, with the smaller changes first.

        Running fewer requests can raise the hits by itself. So the `limit` that this cache's sizes
        set is also given to stock, and to both on shared memory.
        """
        wanted = {}
        for is_ours in (True, False):
            for name, free in self.unsized(is_ours).items():
                wanted[is_ours, name] = free
                if (name == "shared" or not is_ours) and (limited := self._limited(free, limit)):
                    wanted[is_ours, f"{name}, limited"] = limited
            line = with_cache(planned.candidate.line, is_ours)
            wanted[is_ours, "planned"] = Candidate(line, is_ours, self._memory)
        return wanted

    def _limited(self, free: Candidate, limit: int) -> Candidate | None:
        """None if the limit would change neither the pools nor how many requests run."""
        if (self._facts.most_running or sys.maxsize) <= limit:
            return None
        line = free.line.plus(LIMIT_FLAG, str(limit * self._facts.attention_replicas))
        limited = free._replace(line=line, limit=limit)
        before, after = (
            pools and (pools.sizes, min(pools.rows, self._concurrency))
            for pools in map(_pools_of, (free, limited))
        )
        return limited if after and after != before else None


def _roomiest_splitter(question: Question, running: int, kept: int, by_default: int) -> Splitter:
    """A splitter with room for as many running requests as the memory allows.

    `running` are in flight, the printed line must keep room for `kept`, and the default sizes have
    room for `by_default`. If the memory is too little even so, the splitter's `split` says so.
    """
    facts, needs = question.facts, question.facts.needs
    # The chunks in flight are no longer than the trace's prompts. Without chunks they are whole.
    prompts = CHUNKS_IN_FLIGHT * question.longest if needs.window else 0
    on_trace = replace(needs, prefill_tokens=min(needs.prefill_tokens or prompts, prompts))
    # The server counts its room beside whole chunks, whatever the trace. One request always runs.
    kept_window = needs.window_tokens_for(kept) if kept > 1 else 0
    for requests, window_tokens in (
        (max(running, kept), kept_window),
        (kept or running, kept_window),
        (running, 0),
        (min(running, by_default), 0),
    ):
        least = search.least_sizes(on_trace, requests)
        least = least._replace(window_tokens=max(least.window_tokens, window_tokens))
        splitter = Splitter(needs.slot_bytes, facts.page, question.longest, least)
        if splitter.least_memory <= question.memory:
            break
    return splitter


def _pools_of(candidate: Candidate) -> ServerPools | None:
    """None if that server would not start."""
    cache = BACKEND if candidate.is_ours else None
    try:
        return server_pools(candidate.line.flags, cache, candidate.memory)
    except RefusedError:
        return None


def _spelled_out(line: Line, facts: Facts) -> Line:
    """Add the flags that the replays assume, since SGLang's defaults vary with the device."""
    settings = {"--page-size": str(facts.page)}
    if facts.chunk:
        settings["--chunked-prefill-size"] = str(facts.chunk * facts.attention_replicas)
    if facts.needs.slot_bytes.states:
        settings["--mamba-radix-cache-strategy"] = facts.strategy
    for flag, value in settings.items():
        is_overruled = flag == "--page-size" and line.value_of(flag) != value
        line = line if line.has(flag) and not is_overruled else line.plus(flag, value)
    return line


def _capacity(
    question: Question, lines: _Lines, replays: Replays, done: Callable[[Candidate, Run], object]
) -> Capacity | None:
    """Of the line as given, with each cache. It may take half of the time."""
    if (demand := question.demand) is None:
        return None
    facts, given, memory = question.facts, question.facts.given, question.memory
    costs = facts.needs.slot_bytes
    loads = Search(
        question.traffic.workload, demand, memory // (costs.tokens or costs.window_tokens)
    )
    both = [Candidate(with_cache(lines.given.line, ours), ours, memory) for ours in (True, False)]
    deadline = (time.monotonic() + question.deadline) / 2
    return Capacity(
        demand=demand,
        in_sessions=loads.in_sessions,
        curves=loads.run(both, replays, deadline, question.curve, done),
        replicas=facts.replicas,
        gpus=given.tp_size * given.pp_size * facts.replicas // facts.attention_replicas,
    )


def _search(question: Question, lines: _Lines, replays: Replays) -> tuple[list[Trial], list[str]]:
    """The splits that were tried, the best first, and notes."""
    facts, trials = question.facts, dict[Split, Trial]()

    def score(splits: Sequence[Split]) -> list[float]:
        played = replays.run([lines.fixed(split, question.memory) for split in splits])
        trials.update(zip(splits, played, strict=True))
        return [-1 if trial.hit_rate is None else trial.hit_rate for trial in played]

    def waves(jobs: int) -> int:
        return -(-jobs // question.processes)

    records = question.traffic.workload.records
    length = fmean(each.input_length + each.output_length for each in records)
    suited = search.suited_to(length, facts.needs.window + facts.page)
    start, notes = time.monotonic(), []
    starts = [lines.default_mix, *search.USUAL[1:], suited]
    climb = search.Search(lines.splitter, question.memory, starts, score)
    per_wave = (time.monotonic() - start) / waves(len(climb.rates))
    others = 1 + (facts.may_share or facts.is_shared) + (len(_CURVE) - 1) * question.curve
    to_come = waves(search.SPLITS_PER_ROUND) + waves(others + _STOCK_COST * (1 + others))
    for _ in range(search.ROUNDS):
        if time.monotonic() + _CAUTION * per_wave * to_come > question.deadline:
            notes.append("The search was cut short for time. Raise --minutes to try more splits.")
            break
        if not climb.refine():
            break
    best_first = sorted(climb.rates, key=lambda split: -climb.rates[split])
    return [trials[split] for split in best_first], notes


def _cautions(question: Question, candidates: Sequence[Trial]) -> list[str]:
    notes = []
    if question.facts.has_one_pool:
        notes.append("SGLang gives this model one pool, so there is nothing to split.")
    elif len(candidates) > 1 and len({trial.hit_rate for trial in candidates}) == 1:
        notes.append("Every split did equally well. The trace may be too short to fill the pools.")
    if not question.facts.has_one_pool:
        room, asked = candidates[0].room, question.traffic.concurrency
        if room == question.facts.most_running:
            more = "That is the line's --max-running-requests."
        elif room < asked:
            more = f"This memory is too little for all {asked:,} that are in flight."
        elif room > asked and not question.names_concurrency:
            more = "If your peak is lower, give it as --concurrency: smaller pools may hit more."
        else:
            more = "If you need more, plan with a higher --concurrency."
        notes.append(f"The planned split has room for {room:,} running requests. {more}")
    return notes


def _stops(rows: Sequence[Row]) -> list[str]:
    return [
        f"A server would have stopped with {trial.candidate.cache} ({sizes}): {trial.failure}"
        for sizes, trial in rows
        if trial.has_stopped
    ]
