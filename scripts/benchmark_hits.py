"""Token hit rates at equal memory, against stock SGLang. See docs/contributing/benchmarks.md."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click

from hit_cells import SPLITS, STOCK, Cache, Cell, Results, Traffic, trace_option
from unified_cache.names import BACKEND
from unified_cache.replay.outcome import ceiling
from unified_cache.replay.settings import SHAPES, Settings
from unified_cache.traces.reader import read_trace

BUDGETS = (3_000_000, 12_000_000)
PLOTTED_BUDGETS = (2_000_000, 3_000_000, 6_000_000, 12_000_000, 24_000_000)
LEAST_RATE = 1e-4
"""Keeps a ratio finite."""


@dataclass
class Benchmark:
    traffic: list[Traffic]
    results: Results
    ours: Cache
    options: dict[str, Any]

    def grid(self) -> None:
        stock = self._stock("lru", "slru", "tlru")
        cells = self._measure(self._cells(self.traffic, SHAPES, BUDGETS, SPLITS), stock)
        groups: dict[tuple[Traffic, str, int], dict[str, tuple[float, float]]] = {}
        for cell in cells:
            pair = self._best(cell, [self.ours]), self._best(cell, stock)
            groups.setdefault(cell[:3], {})[cell.split] = pair
        same = [pair for splits in groups.values() for pair in splits.values()]
        tuned, rows = [], []
        for (traffic, shape, budget), splits in groups.items():
            ours, theirs = map(max, zip(*splits.values(), strict=True))
            tuned.append((ours, theirs))
            pairs = [*map(splits.get, SPLITS), tuned[-1]]
            shown = [f"{pair[0]:.1%} / {pair[1]:.1%}" if pair else "" for pair in pairs]
            rows.append([traffic.name, shape, _millions(budget), *shown])
        print(f"{self.ours} / the best of stock's {', '.join(c.policy for c in stock)}\n")
        _print_table(["Trace", "Shape", "Budget", *SPLITS, "best split"], rows)
        print(f"\nSame pools: {_summary(same)}\nEach at its best split: {_summary(tuned)}")

    def levels(self) -> None:
        policies = self.options["stock_policy"] or ("lru", "state_cost")
        stock = [Cache(STOCK, policy, level) for policy, level in product(policies, (2, 3))]
        cells = self._cells(self.traffic, ("mamba", "swa+mamba"), BUDGETS, SPLITS)
        self._side_by_side(self._measure(cells, stock), stock)

    def switch(self) -> None:
        if len(self.traffic) != 2:
            raise ValueError("switch needs two traces: the second interrupts the first.")
        traffic = self.traffic[0].interrupted_by(self.traffic[1])
        others = [Cache(BACKEND, "lru"), *self._stock("lru")]
        cells = self._cells([traffic], SHAPES, BUDGETS, ["lean"])
        self._side_by_side(self._measure(cells, others), others)

    def memory(self) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        stock = self._stock("lru")
        cells = self._cells(self.traffic, ["swa+mamba"], PLOTTED_BUDGETS, SPLITS)
        cells = self._measure(cells, stock)
        panels = dict.fromkeys(cell[:2] for cell in cells)
        figure = Figure(figsize=(4.8 * len(panels), 4), layout="constrained")
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            traffic, shape = panel
            for caches, color in (([self.ours], "#0072b2"), (stock, "#d55e00")):
                for splits, style in ((list(SPLITS), "o-"), (["default"], ".:")):
                    shown = [cell for cell in cells if cell[:2] == panel and cell.split in splits]
                    budgets = sorted({cell.budget for cell in shown})
                    rates = [
                        max(self._best(cell, caches) for cell in shown if cell.budget == budget)
                        for budget in budgets
                    ]
                    label = f"{caches[0].name}, {'best' if splits[1:] else 'default'} split"
                    axes.plot(budgets, rates, style, color=color, label=label)
            limit = ceiling(traffic.workload, Settings.page, traffic.warmup).hit_rate
            axes.axhline(limit, color="gray", linestyle="--", label="unlimited memory")
            axes.set(title=f"{traffic.name}, {shape}", xscale="log", ylim=(0, None))
            axes.set(xlabel="Memory, in FULL tokens", ylabel="Token hit rate")
            ticks = sorted({cell.budget for cell in cells})
            axes.set_xticks(ticks, [_millions(tick) for tick in ticks])
            axes.minorticks_off()
            axes.yaxis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
            axes.grid(alpha=0.3)
        figure.legend(
            *axes.get_legend_handles_labels(),
            loc="outside lower center",
            ncols=3,
            frameon=False,
            fontsize="small",
        )
        with rc_context({"svg.hashsalt": BACKEND}):  # the same figures give the same file
            figure.savefig(self.options["plot"], metadata={"Date": None, "Creator": None})
        print(f"Wrote {self.options['plot']}")

    def _stock(self, *policies: str) -> list[Cache]:
        return [Cache(STOCK, policy) for policy in self.options["stock_policy"] or policies]

    def _cells(
        self,
        traffic: Iterable[Traffic],
        shapes: Iterable[str],
        budgets: Iterable[int],
        splits: Iterable[str],
    ) -> list[Cell]:
        """The options win over these defaults. A model with one pool has nothing to split."""
        chosen = self.options
        return [
            Cell(each, shape, budget, split)
            for each, shape in product(traffic, chosen["shape"] or shapes)
            for budget in chosen["budget"] or budgets
            for split in (["default"] if shape == "full" else chosen["split"] or splits)
        ]

    def _measure(self, cells: list[Cell], others: list[Cache]) -> list[Cell]:
        """Return the cells in which every cache has a result."""
        caches = dict.fromkeys([self.ours, *others])
        if not self.options["no_replay"]:
            self.results.fill(product(cells, caches), self.options["jobs"], self.options["redo"])
        done = [cell for cell in cells if all(self.results.rates(cell, cache) for cache in caches)]
        if not done:
            raise ValueError(f"{self.results.path} has no complete cell for these options.")
        if len(done) < len(cells):
            print(f"Left out for want of results: {len(cells) - len(done)} of {len(cells)} cells\n")
        return done

    def _best(self, cell: Cell, caches: Iterable[Cache], part: int = 0) -> float:
        return max(self.results.rates(cell, cache)[part] for cache in caches)

    def _side_by_side(self, cells: list[Cell], others: list[Cache]) -> None:
        caches, rows, pairs = [self.ours, *others], [], []
        for cell in cells:
            parts = cell.traffic.name.split("/")
            for part, name in enumerate(parts):
                rates = [self._best(cell, [cache], part) for cache in caches]
                pairs.append((rates[0], max(rates[1:])))
                label = f"{part + 1}. {name}" if parts[1:] else name
                shown = (f"{rate:.1%}" for rate in rates)
                rows.append([label, cell.shape, _millions(cell.budget), cell.split, *shown])
        _print_table(["Trace", "Shape", "Budget", "Split", *map(str, caches)], rows)
        print(f"\nAgainst the best of the others: {_summary(pairs)}")


def _summary(pairs: Sequence[tuple[float, float]]) -> str:
    mean = geometric_mean(max(ours, LEAST_RATE) / max(other, LEAST_RATE) for ours, other in pairs)
    worst = min(ours - other for ours, other in pairs)
    return f"{mean:.2f}x (geometric mean), {100 * worst:+.1f} points at worst."


def _millions(tokens: int) -> str:
    return f"{tokens / 1e6:g}M"


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")


_FILE = click.Path(dir_okay=False, path_type=Path)
_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"max_content_width": 100})
@click.argument("experiment", type=click.Choice(["grid", "levels", "memory", "switch"]))
@trace_option(required=True)
@click.option("--csv", type=_FILE, default="hits.csv", show_default=True, help="Holds results.")
@click.option("--plot", type=_FILE, default="hits.svg", show_default=True, help="For `memory`.")
@click.option("--policy", default="adaptive", show_default=True, help="This cache's policy.")
@click.option("--stock-policy", multiple=True)
@click.option("--shape", type=click.Choice(SHAPES), multiple=True)
@click.option("--budget", type=_POSITIVE, multiple=True, help="Memory, in FULL tokens.")
@click.option("--split", type=click.Choice(list(SPLITS)), multiple=True)
@click.option("--requests", type=_POSITIVE, help="Play only this many of each trace.")
@click.option("--jobs", type=_POSITIVE, default=1, help="Replays to run at once.")
@click.option(
    "--redo", type=click.Choice([BACKEND, STOCK]), multiple=True, help="Ignore its old results."
)
@click.option("--no-replay", is_flag=True, help="Report on what the CSV file already holds.")
def main(experiment: str, traces: Sequence[tuple[Path, str, int]], **options: Any) -> None:
    """Replay whatever the CSV file lacks for an experiment, and report on it.

    \b
    grid    Shapes, budgets and splits, against stock's best policy.
    levels  Mamba shapes against stock's checkpoint levels 2 and 3. Needs SGLang 1.0.1.
    memory  A plot of hit rate against memory. Needs matplotlib.
    switch  Half of the first trace, the second, then the rest of the first, against LRU.

    --stock-policy, --shape, --budget and --split replace an experiment's own, and can be repeated.
    """
    try:
        traffic = []
        for path, stitch, warmup in traces:
            trace = read_trace(path, limit=options["requests"])
            traffic.append(Traffic(path.name.split(".")[0], trace, [stitch] * len(trace), warmup))
        if len({each.name for each in traffic}) < len(traffic):
            raise ValueError("results are kept by a trace's file name, so the names must differ.")
        results = Results(options["csv"], version("sglang"))
        benchmark = Benchmark(traffic, results, Cache(BACKEND, options["policy"]), options)
        getattr(benchmark, experiment)()
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
