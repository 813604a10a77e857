"""How much load a launch line carries within a time to first token, with each cache.

The load is a number of sessions if the trace is mostly conversations, and else a rate of requests.
From a first guess it is doubled or halved until the answer lies between two loads, and that gap
is then halved three times. For example, if 32 sessions are in time and 64 are not, 45 come next.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unified_cache.launch.serving import serving
from unified_cache.names import BACKEND
from unified_cache.plan.trials import Candidate, Replays
from unified_cache.replay.load import (
    MOST_SESSIONS,
    Arrivals,
    Load,
    Sessions,
    mean_lengths,
    usual_seconds,
)
from unified_cache.replay.outcome import Timing
from unified_cache.replay.step_times import StepTimes
from unified_cache.replay.timed import play_timed
from unified_cache.traces.workload import Workload

PERCENTILE = 90
_FINEST = 2 ** (1 / 8) * 1.001
"""The search ends when the two loads differ by less than this factor."""
_RANGE = 64
"""A rate is looked for within this factor of the first guess."""
_MOST_BACKLOG = 0.1
_DEFAULT_TARGET = 100


class Demand(NamedTuple):
    """The operator's question."""

    ttft: float
    times: StepTimes
    sessions: int | None = None
    rate: float | None = None
    """Either is the load for which GPUs are counted."""


class Run(NamedTuple):
    load: float
    timing: Timing | None
    """None if the server would have stopped."""
    span: float = math.inf
    """For how many seconds requests came at the rate."""

    def is_within(self, ttft: float) -> bool:
        """A short trace ends before its backlog is late, so the waits must be short beside it."""
        most = min(ttft, _MOST_BACKLOG * self.span)
        return self.timing is not None and self.timing.ttft(PERCENTILE) <= most


@dataclass
class Curve:
    """One cache's replays, by load."""

    candidate: Candidate
    ttft: float
    step: int
    """The least difference between two loads."""
    runs: dict[float, Run] = field(default_factory=dict)
    carried: float = 0
    too_much: float = math.inf
    """The answer lies between these two loads."""

    def narrow(self, run: Run) -> None:
        if run.is_within(self.ttft):
            self.carried = run.load
        else:
            self.too_much = run.load

    @property
    def is_lower_bound(self) -> bool:
        """Whether the trace or the time was too short to find the answer."""
        return self.too_much > max(_FINEST * self.carried, self.carried + self.step)

    @property
    def timings(self) -> list[tuple[float, Timing]]:
        return [(load, run.timing) for load, run in sorted(self.runs.items()) if run.timing]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    demand: Demand
    in_sessions: bool
    curves: Sequence[Curve]
    """This cache's, and then stock's. Their loads are those of one replica."""
    replicas: int
    gpus: int
    """Of the whole line."""

    @property
    def unit(self) -> str:
        return "sessions" if self.in_sessions else "requests a second"

    @property
    def target(self) -> float:
        return self.demand.sessions or self.demand.rate or _DEFAULT_TARGET

    def gpus_for(self, curve: Curve) -> int | None:
        """Of as many whole servers as the target needs."""
        carried = curve.carried * self.replicas
        return math.ceil(self.target / carried) * self.gpus if carried else None

    def sentences(self) -> list[str]:
        ours, stock = (self._carried(curve) for curve in self.curves)
        sentences = [
            f"With {PERCENTILE}% of first tokens within {self.demand.ttft:g} s, this line carries"
            f" {ours} {self.unit} with this cache, and {stock} with stock's."
        ]
        if all(timings := [c.carried and c.runs[c.carried].timing for c in self.curves]):
            ours, stock = (shown(t.ttft(100)) for t in timings if isinstance(t, Timing))
            sentences.append(f"The longest waits are then {ours} s and {stock} s.")
            ours, stock = (
                f"{'at most ' * curve.is_lower_bound}{self.gpus_for(curve):,}"
                for curve in self.curves
            )
            sentences.append(
                f"For {shown(self.target)} {self.unit}, this cache needs {ours} GPUs, and stock's"
                f" {stock}."
            )
        return [*sentences, f"Time is simulated, with step times from {self.demand.times.source}."]

    def _carried(self, curve: Curve) -> str:
        more = "at least " if curve.is_lower_bound else ""
        return more + shown(curve.carried * self.replicas) if curve.carried else "no"

    def as_json(self) -> dict[str, object]:
        return {
            "text": " ".join(self.sentences()),
            "simulated": True,
            "step_times": self.demand.times.source,
            "unit": "sessions" if self.in_sessions else "requests_per_second",
            "ttft_seconds": self.demand.ttft,
            "percentile": PERCENTILE,
            "target": self.target,
            "caches": {
                curve.candidate.cache: {
                    "carries": curve.carried * self.replicas,
                    "is_lower_bound": curve.is_lower_bound,
                    "gpus": self.gpus_for(curve),
                    "curve": [
                        {"load": load * self.replicas, **timing.as_json()}
                        for load, timing in curve.timings
                    ],
                }
                for curve in self.curves
            },
        }


def shown(load: float) -> str:
    return f"{load:,.0f}" if load >= 100 else f"{load:.3g}"


class _Job(NamedTuple):
    candidate: Candidate
    times: StepTimes
    load: float
    in_sessions: bool


def _play(job: _Job, workload: Workload, warmup: int) -> Run:
    load: Load = (
        Sessions(workload, int(job.load), usual_seconds(workload, int(job.load), job.times))
        if job.in_sessions
        else Arrivals(workload, job.load, warmup)
    )
    line, is_ours, memory, _ = job.candidate
    try:
        served = serving(line.flags, memory, load.concurrency, BACKEND if is_ours else None)
        span = math.inf if job.in_sessions else (len(workload) - warmup) / job.load
        return Run(job.load, play_timed(load, served.settings, job.times).timing, span)
    except ValueError:  # the plan's table tells what is wrong with such a line
        return Run(job.load, None)


class Search:
    def __init__(self, workload: Workload, demand: Demand, memory_tokens: int) -> None:
        """`memory_tokens` is about how many tokens the pools hold."""
        self._demand = demand
        follow_ups = len(workload) - len(workload.conversations())
        self.in_sessions = bool(demand.sessions) or (
            not demand.rate and 2 * follow_ups >= len(workload)
        )
        prompt, output = mean_lengths(workload)
        if self.in_sessions:
            # More sessions than that would only repeat each other.
            self._least, self._most = 1.0, float(min(max(len(workload) // 4, 1), MOST_SESSIONS))
            self._first = self._rounded(memory_tokens / (prompt + output))
        else:
            prefill = demand.times.prefill([(0, prompt)])
            self._least, self._most = 1 / prefill / _RANGE, _RANGE / prefill
            self._first = self._rounded(1 / prefill / 2)

    def run(
        self,
        candidates: Sequence[Candidate],
        replays: Replays,
        deadline: float,
        with_curve: bool,
        done: Callable[[Candidate, Run], object],
    ) -> list[Curve]:
        """Past the deadline, the answer is narrowed down no further."""
        curves = [
            Curve(candidate, self._demand.ttft, int(self.in_sessions)) for candidate in candidates
        ]

        def play(wanted: Sequence[tuple[Curve, float]]) -> None:
            jobs = [_Job(c.candidate, self._demand.times, n, self.in_sessions) for c, n in wanted]
            for (curve, load), run in zip(wanted, replays.map(_play, jobs), strict=True):
                curve.runs[load] = run
                done(curve.candidate, run)

        while wanted := [(c, load) for c in curves if (load := self._next(c, deadline))]:
            play(wanted)
            for curve, load in wanted:
                curve.narrow(curve.runs[load])
        if with_curve:  # both caches from well below the lower answer to well past the higher
            carried = [curve.carried or self._least for curve in curves]
            ends = dict.fromkeys(map(self._rounded, (min(carried) / 2, 2 * max(carried))))
            play([(curve, load) for curve in curves for load in ends if load not in curve.runs])
        return curves

    def _next(self, curve: Curve, deadline: float) -> float | None:
        low, high = curve.carried, curve.too_much
        if not curve.runs:
            return self._first
        if low and (high / low < _FINEST or time.monotonic() > deadline):
            return None
        if not low or high == math.inf:
            load = self._rounded(2 * low or high / 2)
        else:
            load = self._rounded(math.sqrt(low * high))
        return None if load in curve.runs else load

    def _rounded(self, load: float) -> float:
        load = min(max(load, self._least), self._most)
        return round(load) if self.in_sessions else float(f"{load:.3g}")
