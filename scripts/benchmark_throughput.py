"""Throughput and time to first token against load, on a simulated clock. Stock gets its best flags.

Results are kept in a CSV file, and only what it lacks is played. Exits with 1 if this cache ever
serves under 0.97 of stock's requests, or under 0.85 of its own peak at a higher load.
"""

import csv
import gc
import multiprocessing
import shlex
import sys
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import click

from unified_cache.launch.line import GPUS, RefusedError, assumed_gpu
from unified_cache.names import BACKEND
from unified_cache.replay.load import Arrivals, Load, Sessions, usual_seconds
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import STITCHES, Workload

LEAST_OF_STOCK, LEAST_OF_PEAK = 0.97, 0.85
STOCK_FLAGS = (
    "",
    "--schedule-policy shortest-prefill-first",
    "--enable-unified-memory",
    "--enable-unified-memory --schedule-policy lpm",
    "--enable-unified-memory --schedule-policy shortest-prefill-first",
)


class Job(NamedTuple):
    gpu: str
    gib: float
    flags: str
    load: float
    cache: str
    """This cache's name, or stock's further flags."""

    @property
    def model(self) -> str:
        words = shlex.split(self.flags)
        return Path(words[words.index("--model-path") + 1]).name

    @property
    def key(self) -> tuple[str, float, str]:
        return self.model, self.load, self.cache


class Result(NamedTuple):
    model: str
    load: float
    cache: str
    served: float
    """Requests a second. It is 0 if stock would refuse the flags, or stop."""
    median: float = 0
    p90: float = 0
    longest: float = 0


_workload: Workload
_options: dict[str, Any]
"""Workers inherit both."""


def play(job: Job) -> Result:
    from unified_cache.launch.serving import deployment_of, serving
    from unified_cache.replay.outcome import StoppedError
    from unified_cache.replay.step_times import kernel_times
    from unified_cache.replay.timed import play_timed

    assumed_gpu.set(GPUS[job.gpu])
    flags, is_ours = shlex.split(job.flags), job.cache == BACKEND
    times, sessions = kernel_times(deployment_of(flags)), int(job.load)
    if _options["rates"]:
        load: Load = Arrivals(_workload, job.load, len(_workload) // 4)
    else:
        seconds = _options["seconds"] or usual_seconds(_workload, sessions, times)
        load = Sessions(_workload, sessions, seconds, _options["seed"])
    line = flags if is_ours else [*flags, *job.cache.split()]
    try:
        served = serving(line, int(job.gib * 2**30), load.concurrency, BACKEND if is_ours else None)
        timing = play_timed(load, served.settings, times).timing
    except (RefusedError, StoppedError):
        if is_ours:
            raise
        return Result(*job.key, 0)
    assert timing is not None
    return Result(*job.key, timing.requests_per_second, *map(timing.ttft, (50, 90, 100)))


def play_missing(jobs: Sequence[Job], path: Path, processes: int) -> list[Result]:
    with path.open("a+", newline="") as file:
        file.seek(0)
        rows = (
            Result(model, float(load), cache, *map(float, (served, median, p90, longest)))
            for model, load, cache, served, median, p90, longest in filter(None, csv.reader(file))
        )
        known = {result[:3]: result for result in rows}
        warnings.simplefilter("ignore")  # about the missing GPU
        from unified_cache.launch import serving  # noqa: F401 (once, for all workers)
        from unified_cache.replay import timed  # noqa: F401

        gc.freeze()
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as workers:
            for result in workers.map(play, [job for job in jobs if job.key not in known]):
                known[result[:3]] = result
                csv.writer(file).writerow(result)
                file.flush()
    return [known[job.key] for job in jobs]


Curves = dict[str, list[tuple[Result, Result]]]
"""For each model and load: this cache's result, and stock's with the highest throughput."""


def curves_of(results: Sequence[Result]) -> Curves:
    curves: Curves = {}
    for ours in (result for result in results if result.cache == BACKEND):
        stocks = (each for each in results if each[:2] == ours[:2] and each is not ours)
        curves.setdefault(ours.model, []).append((ours, max(stocks, key=lambda r: r.served)))
    return curves


def faults(curves: Curves) -> Iterable[str]:
    for model, pairs in curves.items():
        peaks = accumulate((ours.served for ours, _ in pairs), max)
        for (ours, stock), peak in zip(pairs, peaks, strict=True):
            if ours.served < LEAST_OF_STOCK * stock.served:
                yield f"{model} at {ours.load:g}: {ours.served / stock.served:.2f} of stock's"
            if ours.served < LEAST_OF_PEAK * peak:
                yield f"{model} at {ours.load:g}: {ours.served / peak:.2f} of its peak"


def print_table(curves: Curves) -> None:
    figures = "Requests a second", "Median TTFT, s", "90th percentile, s", "Longest, s"
    print(f"| Model | Load | {' | '.join(figures)} | Stock's best flags |\n{'| --- ' * 7}|")
    for pairs in curves.values():
        for ours, stock in pairs:
            cells = [f"{ours.served:.2f} / {stock.served:.2f}"]
            cells += [f"{a:,.1f} / {b:,.1f}" for a, b in zip(ours[4:], stock[4:], strict=True)]
            print(f"| {ours.model} | {ours.load:g} | {' | '.join(cells)} | {stock.cache} |")
    print("\nEach cell has this cache's figure, and then stock's. Time is simulated.")


def draw(curves: Curves, results: Sequence[Result], unit: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    size = 3 * len(curves), 5
    figure, grid = plt.subplots(2, len(curves), figsize=size, sharex="col", squeeze=False)
    for (top, bottom), (model, pairs) in zip(grid.T, curves.items(), strict=True):
        loads = [ours.load for ours, _ in pairs]
        plain = [each for each in results if (each.model, each.cache) == (model, "")]
        for series, label, colour in (
            (plain, "stock, defaults", "#8c959f"),
            ([stock for _, stock in pairs], "stock, best flags", "#c45a00"),
            ([ours for ours, _ in pairs], BACKEND, "#0a66b7"),
        ):
            alive = [each for each in series if each.served]
            at, style = [each.load for each in alive], {"color": colour, "marker": "."}
            top.plot(at, [each.served for each in alive], label=label, **style)
            bottom.plot(at, [each.median for each in alive], **style)
            bottom.plot(at, [each.longest for each in alive], ":", color=colour)
        top.set(title=model, ylim=0)
        top.title.set_fontsize(10)
        bottom.set(xscale="log", yscale="log", xlabel=unit)
        bottom.set_xticks(loads, [f"{load:g}" for load in loads])
        bottom.minorticks_off()
    grid[0, 0].set_ylabel("Requests a second")
    grid[1, 0].set_ylabel("TTFT in s: median,\nand longest (dotted)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper center", ncols=3)
    figure.tight_layout(rect=(0, 0, 1, 0.94))
    figure.savefig(path, dpi=110)


_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"max_content_width": 100, "show_default": True})
@click.argument("trace", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--line",
    "lines",
    type=(click.Choice(list(GPUS)), click.FloatRange(min=0, min_open=True), str, str),
    multiple=True,
    required=True,
    metavar="GPU GIB FLAGS LOADS",
    help="A launch line with --model-path, and its loads, such as 16,32,64. Can be repeated.",
)
@click.option("--rates", is_flag=True, help="The loads are requests a second, and not sessions.")
@click.option("--stitch", type=click.Choice(STITCHES), default="prompt")
@click.option("--requests", type=click.IntRange(min=1), help="Read only this many.")
@click.option("--seconds", type=click.IntRange(min=1), help="As for `replay --sessions`.")
@click.option("--seed", default=0, help="Chooses the sessions.")
@click.option("--results", type=_FILE, default="throughput.csv", help="One for each experiment.")
@click.option("--plot", type=_FILE, help="An image to write.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Replays to run at once.")
def main(trace: Path, lines: Sequence[tuple[str, float, str, str]], **options: Any) -> None:
    global _workload, _options
    _options = options
    try:
        _workload = Workload(read_trace(trace, limit=options["requests"]), options["stitch"])
        jobs = [
            Job(gpu, gib, flags, load, cache)
            for gpu, gib, flags, loads in lines
            for load in sorted(map(float, loads.split(",")))
            for cache in (BACKEND, *STOCK_FLAGS)
        ]
        if len({job.key for job in jobs}) < len(jobs) or not all(job.load > 0 for job in jobs):
            raise ValueError("give each model once, and each of its loads once and above 0.")
        results = play_missing(jobs, options["results"], options["jobs"])
        print_table(curves := curves_of(results))
        if options["plot"]:
            unit = "Requests sent a second" if options["rates"] else "Sessions"
            draw(curves, results, unit, options["plot"])
    except (ValueError, OSError, BrokenExecutor) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit("\n".join(faults(curves)) or 0)


if __name__ == "__main__":
    main()
