"""The scheduler's CPU time and host memory that this cache takes, with slot tensors on a CPU."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import click

from cpu_cases import (
    BUILT_IN,
    HYBRID,
    Case,
    busy_case,
    in_fork,
    line_case,
    longest_pause,
    time_among_leaves,
    time_in_turns,
    time_queue,
    trace_case,
    weigh_passes,
)
from hit_cells import trace_option
from unified_cache.names import BACKEND
from unified_cache.replay.settings import Settings
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

Row = Sequence[str]

_PROMPTS = 60_000


@dataclass
class Benchmark:
    """Each experiment yields its table's headings, and then its rows."""

    traces: list[Case]
    options: dict[str, Any]

    def ratios(self) -> Iterable[Row]:
        built_in = () if self.options["lines"] else BUILT_IN
        return self._ratios(self._chosen([*built_in[:1], *self.traces, *built_in[1:]]))

    def busy(self) -> Iterable[Row]:
        return self._ratios(
            self._chosen([busy_case(case) for case in (*BUILT_IN[:1], *self.traces)])
        )

    def _ratios(self, cases: list[Case]) -> Iterable[Row]:
        yield "Case", f"{BACKEND}, µs per request", "stock, µs per request", "Ratio"
        for case in cases:
            counted = case.requests - case.warmup
            ours, stock = (mean(map(sum, rounds)) / counted for rounds in self._take_turns(case))
            yield case.name, _micros(ours), _micros(stock), f"{ours / stock:.2f}"

    def stalls(self) -> Iterable[Row]:
        cases = self._chosen(self.traces)
        yield "Case", "Cache", "Calls", "99.9th percentile, µs", "Longest, µs"
        for case in cases:
            for name, rounds in zip((BACKEND, "stock"), self._take_turns(case), strict=True):
                tail = median(sorted(calls)[len(calls) * 999 // 1000] for calls in rounds)
                longest = median(map(max, rounds))
                yield case.name, name, f"{len(rounds[0]):,}", _micros(tail), _micros(longest)

    def pauses(self) -> Iterable[Row]:
        prompts = self.options["requests"] or _PROMPTS
        yield "Shape", f"{BACKEND}, ms", "stock, ms", "Ratio"
        for shape in "full", "mamba":
            settings = Settings(shape=shape)
            sides = self._ours(settings), replace(settings, backend=None)
            ours, stock = (in_fork(longest_pause, prompts, side) for side in sides)
            yield shape, f"{ours / 1e6:.1f}", f"{stock / 1e6:.1f}", f"{ours / stock:.2f}"

    def queue(self) -> Iterable[Row]:
        yield "Waiting", "Arrivals", f"{BACKEND}, µs per round", "stock with lpm, µs", "Ratio"
        sides = self._ours(Settings()), Settings(backend=None, schedule="lpm")
        for waiting, is_busy in product((128, 1000), (False, True)):
            ours, stock = (in_fork(time_queue, waiting, is_busy, side) for side in sides)
            figures = _micros(ours), _micros(stock), f"{ours / stock:.2f}"
            yield f"{waiting:,}", "one a round" if is_busy else "none", *figures

    def growth(self) -> Iterable[Row]:
        counts, settings = self.options["leaves"], self._ours(Settings(shape=HYBRID))
        yield "Call", *(f"{count:,} leaves, µs" for count in counts), "Ratio"
        rounds = [
            [in_fork(time_among_leaves, count, settings) for count in counts]
            for _ in range(self.options["rounds"])
        ]
        for call in rounds[0][0]:
            few, many = (min(each[size][call] for each in rounds) for size in range(2))
            yield call, f"{few / 1e3:.1f}", f"{many / 1e3:.1f}", f"{many / few:.2f}"

    def memory(self) -> Iterable[Row]:
        cases = self._chosen(self.traces)
        yield (
            "Case",
            "Requests",
            "Cached tokens",
            "Host, MB",
            "Host, B per token",
            "Slots, B per token",
        )
        for case in cases:
            passes = in_fork(weigh_passes, case, self._ours(case.settings), self.options["passes"])
            for number, (tokens, host, slots) in enumerate(passes, 1):
                sizes = host / 1e6, host / max(tokens, 1), slots / max(tokens, 1)
                counts = f"{number * case.requests:,}", f"{tokens:,}"
                yield case.name, *counts, *(f"{size:.1f}" for size in sizes)

    def _ours(self, settings: Settings) -> Settings:
        return replace(settings, policy=self.options["policy"])

    def _chosen(self, cases: list[Case]) -> list[Case]:
        if not cases:
            raise ValueError("this experiment needs a --trace.")
        names = [case.name for case in cases]
        if unknown := set(self.options["case"]) - set(names):
            raise ValueError(f"unknown case {min(unknown)!r}. Use one of: {', '.join(names)}.")
        return [case for case in cases if case.name in (self.options["case"] or names)]

    def _take_turns(self, case: Case) -> Iterable[Sequence[Sequence[int]]]:
        """For this cache and then for stock's, the times of every round's calls."""
        sides = self._ours(case.settings), replace(case.settings, backend=None)
        metrics = self.options["enable_metrics"]
        rounds = [time_in_turns(case, sides, metrics) for _ in range(self.options["rounds"])]
        return zip(*rounds, strict=True)


def _micros(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e3:,.0f}"


def _print_table(rows: Iterable[Row]) -> None:
    for number, row in enumerate(rows):
        print("|", " | ".join(row), "|", flush=True)
        if not number:
            print("|", " | ".join(["---"] * len(row)), "|", flush=True)


_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"max_content_width": 100, "show_default": True})
@click.argument(
    "experiment",
    type=click.Choice(["ratios", "busy", "queue", "stalls", "pauses", "growth", "memory"]),
)
@trace_option(required=False)
@click.option("--requests", type=_POSITIVE, help="Play only this many of each trace.")
@click.option("--case", multiple=True, help="Measure only the cases with these names.")
@click.option("--policy", default="adaptive", help="This cache's policy. Stock's is lru.")
@click.option("--rounds", type=_POSITIVE, default=3, help="How often to measure.")
@click.option(
    "--line",
    "lines",
    type=(click.FloatRange(min=0, min_open=True), str),
    multiple=True,
    metavar="GIB FLAGS",
    help="Play the traces in the memory that the flag alone makes of this launch line, at pages 1"
    " and 64. Stock gets the same memory. Can be repeated.",
)
@click.option("--concurrency", type=_POSITIVE, default=16, help="For --line.")
@click.option("--enable-metrics", is_flag=True, help="For `ratios` and `stalls`, in both caches.")
@click.option(
    "--leaves", type=click.IntRange(min=2), nargs=2, default=(10_000, 100_000), help="For `growth`."
)
@click.option("--passes", type=_POSITIVE, default=10, help="For `memory`.")
def main(experiment: str, traces: Sequence[tuple[Path, str, int]], **options: Any) -> None:
    """Measure an experiment, and print a Markdown table. Use an idle machine.

    \b
    ratios  CPU time per request, against stock's: short prompts, each trace, a 128k prompt,
            and a conversation's thousandth turn.
    busy    The same for short prompts and each trace, with 256 requests running and 256 waiting.
    queue   Ordering and holding a long queue, against stock's ordering under lpm.
    stalls  The slowest single calls on each trace, against stock's.
    pauses  The longest garbage collection, with 60,000 short prompts (or --requests) cached.
    growth  One match, and one eviction for each pool, in a small tree and a large one.
    memory  What the cache holds while each trace is played again and again under new salts.
    """
    try:
        cases = []
        for path, stitch, warmup in traces:
            workload = Workload(read_trace(path, limit=options["requests"]), stitch)
            name = path.name.split(".")[0]
            plain = [trace_case(name, workload, warmup, shape) for shape in ("full", HYBRID)]
            cases += [
                line_case(
                    plain[0],
                    int(gib * (1 << 30)),
                    [*shlex.split(flags), "--page-size", page],
                    options["concurrency"],
                )
                for gib, flags in options["lines"]
                for page in ("1", "64")
            ] or plain
        _print_table(getattr(Benchmark(cases, options), experiment)())
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"\nSGLang {version('sglang')}, {options['policy']} policy, slot tensors on a CPU.")


if __name__ == "__main__":
    main()
