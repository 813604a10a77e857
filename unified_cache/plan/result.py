"""A finished plan, and its forms: JSON, table cells for the terminal, and an HTML page."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from unified_cache.core.history.misses import DESCRIPTIONS
from unified_cache.launch.facts import Facts
from unified_cache.launch.line import Line
from unified_cache.names import BACKEND
from unified_cache.plan.capacity import PERCENTILE, Capacity, shown
from unified_cache.plan.trials import Trial
from unified_cache.plan.units import format_bytes, pool_cells, pool_headings, prices
from unified_cache.plan.verdict import Verdict
from unified_cache.replay.outcome import Timing
from unified_cache.traces.trace import printable

FORMAT_VERSION = 1

# Where the curve lies in the template's SVG.
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 398, 12, 216
_GRID_STEPS = (1, 2, 5, 10, 20)
"""The distances that the curve's grid lines may have, in percent."""


class Row(NamedTuple):
    sizes: str
    """Where the pools' sizes come from."""
    trial: Trial


class Point(NamedTuple):
    """A point of the curve: this cache with the plan's mix, and stock with its default split."""

    memory: int
    ours: Trial
    stock: Trial


@dataclass(frozen=True, kw_only=True)
class Plan:
    trace: str
    facts: Facts
    memory: int
    concurrency: int
    """The most requests that were in flight, running or waiting."""
    versions: Mapping[str, str]
    requests: int
    """Those after the warm-up, which alone are counted."""
    warmup: int
    prompt_tokens: int
    ceiling: float
    capacity: Capacity | None
    verdict: Verdict
    given: Trial
    rows: Sequence[Row]
    candidates: Sequence[Trial]
    """The fixed splits, the best first."""
    curve: Sequence[Point]
    notes: Sequence[str]

    @property
    def line(self) -> Line:
        return self.verdict.choice.candidate.line

    def as_json(self) -> dict[str, object]:
        facts, given, best = self.facts, self.facts.given, self.candidates[0]
        slot_bytes = facts.needs.slot_bytes
        rows = {(trial.candidate.is_ours, sizes): self._trial(trial) for sizes, trial in self.rows}
        return {
            "format_version": FORMAT_VERSION,
            "versions": self.versions,
            "capacity": self.capacity and self.capacity.as_json(),
            "verdict": {
                "text": " ".join(self.verdict.sentences),
                "launch_line": [*self.line.command, *self.line.flags],
                "flags": _flags(self.line),
                "saved_tokens": self.verdict.saved,
                "stock_does_as_well": self.verdict.stock_does_as_well,
                **self._trial(self.verdict.choice),
            },
            "trace": {
                "name": self.trace,
                "warmup": self.warmup,
                "requests": self.requests,
                "prompt_tokens": self.prompt_tokens,
            },
            "model": {
                "model": given.model_path,
                "tp": given.tp_size,
                "dtype": given.dtype,
                "kv_cache_dtype": given.kv_cache_dtype,
                "mamba_ssm_dtype": given.mamba_ssm_dtype,
                "trust_remote_code": given.trust_remote_code,
                "shape": facts.shape,
                "window": facts.needs.window or None,
            },
            "bytes": {
                "memory": self.memory,
                "full_token": slot_bytes.tokens,
                "swa_token": slot_bytes.window_tokens,
                "state": slot_bytes.states,
            },
            "settings": {
                "page": facts.page,
                "chunk": facts.chunk,
                "concurrency": self.concurrency,
                "concurrency_reached": best.most_running,
                "replicas": facts.replicas,
            },
            "flags": _flags(best.candidate.line),
            "planned": self._trial(best),
            "given": self._trial(self.given),
            "default": rows[True, "default"],
            "shared": rows.get((True, "shared")),
            "stock_at_planned": rows[False, "planned"],
            "stock_at_default": rows[False, "default"],
            "stock_at_shared": rows.get((False, "shared")),
            "shared_limited": rows.get((True, "shared, limited")),
            "stock_at_default_limited": rows.get((False, "default, limited")),
            "stock_at_shared_limited": rows.get((False, "shared, limited")),
            "ceiling": {"hit_rate": self.ceiling},
            "candidates": [self._trial(trial) for trial in self.candidates],
            "curve": [
                {"memory": memory, BACKEND: self._trial(ours), "stock": self._trial(stock)}
                for memory, ours, stock in self.curve
            ],
            "notes": list(self.notes),
        }

    def _trial(self, trial: Trial) -> dict[str, object]:
        return {
            **trial.split._asdict(),
            "bytes": trial.split.allocated.bytes_at(self.facts.needs.slot_bytes),
            "hit_rate": trial.hit_rate,
            "miss_tokens": trial.misses,
            "failure": trial.failure,
            "stopped": trial.has_stopped,
            "running_requests": trial.room,
            "mean_running": round(trial.mean_running, 1),
            "most_running": trial.most_running,
        }


def _flags(line: Line) -> list[str]:
    """The line's flags without the model, for a caller that names the model itself."""
    return list(line.without("--model-path").flags)


def summary(plan: Plan) -> list[tuple[str, str]]:
    facts, needs, given = plan.facts, plan.facts.needs, plan.facts.given
    window = f", window {needs.window:,}" if needs.window else ""
    after = f" after a warm-up of {plan.warmup:,}" if plan.warmup else ""
    return [
        ("Model", f"{printable(given.model_path)} ({facts.shape}{window}), TP {given.tp_size}"),
        ("Costs", prices(needs.slot_bytes)),
        ("Memory", f"{format_bytes(plan.memory)} for the pools, on each GPU"),
        ("Trace", f"{printable(plan.trace)}, {plan.requests:,} requests{after}"),
        (
            "Replays",
            f"SGLang {plan.versions['sglang']}, at most {plan.verdict.choice.most_running} requests"
            f" ran at once, splits tried: {len(plan.candidates)}",
        ),
    ]


def headings(plan: Plan) -> list[str]:
    return [*pool_headings(plan.facts.needs.slot_bytes), "Room", "Running", "Hit rate"]


def cells(plan: Plan, trial: Trial) -> list[str]:
    running = "" if trial.hit_rate is None else f"{trial.mean_running:.1f}"
    pools = pool_cells(plan.facts.needs.slot_bytes, trial.split.sizes, trial.is_shared)
    return [*pools, f"{trial.room:,}", running, trial.shown]


def render(plan: Plan) -> str:
    """One HTML page that fetches nothing and runs nothing."""
    pages = Environment(
        loader=PackageLoader("unified_cache.plan", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        bytes=format_bytes, percent="{:.1%}".format, printable=printable, load=shown
    )
    return pages.get_template("report.html.jinja").render(
        plan=plan,
        summary=summary,
        headings=headings,
        cells=cells,
        backend=BACKEND,
        reasons=DESCRIPTIONS,
        Axes=_Axes,
        load_charts=_load_charts,
        percentile=PERCENTILE,
    )


class _Axes:
    """Hit rate against the logarithm of memory."""

    def __init__(self, plan: Plan) -> None:
        self._curve = plan.curve
        highest = max(1, math.ceil(100 * plan.ceiling))
        step = next(step for step in _GRID_STEPS if highest <= 5 * step)
        self.percents = range(0, highest + step, step)

    def x(self, memory: int) -> float:
        first, last = self._curve[0].memory, self._curve[-1].memory
        return round(_LEFT + math.log(memory / first, last / first) * (_RIGHT - _LEFT), 1)

    def y(self, rate: float) -> float:
        return round(_BOTTOM - 100 * rate / self.percents[-1] * (_BOTTOM - _TOP), 1)

    def points(self, cache: str) -> list[tuple[float, float]]:
        rates = [(point.memory, getattr(point, cache).hit_rate) for point in self._curve]
        return [(self.x(memory), self.y(rate)) for memory, rate in rates if rate is not None]


class _LoadChart:
    """A figure of each cache against the logarithm of the load."""

    def __init__(
        self, capacity: Capacity, title: str, figure: Callable[[Timing], float], limit: float = 0
    ) -> None:
        """With a `limit`, the figure's axis is logarithmic too, and a line marks that value."""
        self.title, self.limit = title, limit
        self._series = [
            [(load * capacity.replicas, figure(timing)) for load, timing in curve.timings]
            for curve in capacity.curves
        ]
        loads, values = zip(*(point for series in self._series for point in series), strict=True)
        self._least, self._most = min(loads), max(loads)
        self.loads = [self._least * (self._most / self._least) ** (n / 4) for n in range(5)]
        if capacity.in_sessions:
            self.loads = sorted(set(map(round, self.loads)))
        if limit:
            low = math.floor(math.log10(max(min(*values, limit), limit / 1000)))
            high = math.floor(math.log10(max(*values, limit))) + 1
            self.ticks = [10.0**power for power in range(low, high + 1)]
        else:
            highest = max(values) or 1
            unit = 10 ** math.floor(math.log10(highest / 5))
            step = next(unit * times for times in _GRID_STEPS if highest <= 5 * unit * times)
            self.ticks = [step * number for number in range(math.ceil(highest / step) + 1)]

    def x(self, load: float) -> float:
        width = math.log(self._most / self._least)
        share = math.log(load / self._least) / width if width else 0.5
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        share = math.log(max(value, low) / low, high / low) if self.limit else value / high
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def points(self, cache: str) -> list[tuple[float, float]]:
        return [(self.x(load), self.y(value)) for load, value in self._series[cache == "stock"]]


def _load_charts(capacity: Capacity) -> list[_LoadChart]:
    if not any(curve.timings for curve in capacity.curves):
        return []
    return [
        _LoadChart(
            capacity,
            "Requests served a second",
            lambda timing: timing.requests_per_second * capacity.replicas,
        ),
        _LoadChart(
            capacity,
            f"Seconds to the first token, {PERCENTILE}th percentile",
            lambda timing: timing.ttft(PERCENTILE),
            capacity.demand.ttft,
        ),
    ]
