"""The replays behind benchmark_hits.py, and the CSV file that remembers their hit rates."""

import csv
import gc
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from unified_cache.names import BACKEND
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings
from unified_cache.traces.trace import Trace
from unified_cache.traces.workload import STITCHES, Workload

STOCK = "stock"
SAME_IN_FLIGHT = {"UNIFIED_CACHE_ADMISSION": "0"}
"""Holding requests back raises hits by itself, which only a replay with a clock can judge."""
SWA_TOKEN_COST, STATE_COST = 5, 3072
"""In FULL tokens, the unit of a budget."""
SPLITS = {"default": (0.8, 3413), "lean": (0.2, 8192), "leanest": (0.05, 32768)}
"""SWA tokens per FULL token, and FULL tokens for a state."""
POLICY_CONFIGS = {"tlru": {"threshold": 4096, "next_prompt_estimate": 1024}}


def trace_option(required: bool) -> Callable[[Any], Any]:
    path = click.Path(dir_okay=False, path_type=Path)
    return click.option(
        "--trace",
        "traces",
        type=(path, click.Choice(STITCHES), click.IntRange(min=0)),
        metavar="FILE STITCH WARMUP",
        multiple=True,
        required=required,
        help="A trace, with its --stitch and --warmup as in `unified-cache replay`.",
    )


class Traffic:
    """A workload whose hit rate is taken part by part."""

    def __init__(
        self,
        name: str,
        trace: Trace,
        stitches: Sequence[str],
        warmup: int,
        cuts: Sequence[int] = (),
    ) -> None:
        self.name, self.trace, self.stitches, self.warmup = name, trace, stitches, warmup
        self.workload = Workload(trace, stitches)
        self.parts = list(zip([warmup, *cuts], [*cuts, len(trace)], strict=True))
        if any(start >= stop for start, stop in self.parts):
            raise ValueError(f"{name} has no request to count after a warm-up of {warmup}.")

    def interrupted_by(self, other: "Traffic") -> "Traffic":
        """Half of this, then all of the other, then the rest of this."""
        trace, records = Trace(self.trace.block_size), self.trace.records
        half = (self.warmup + len(records)) // 2
        trace.extend(self.trace, records[:half], "outer")
        trace.extend(other.trace, other.trace.records, "inner")
        cuts = half, len(trace)
        trace.extend(self.trace, records[half:], "outer")
        stitches = [*self.stitches[:half], *other.stitches, *self.stitches[half:]]
        return Traffic(f"{self.name}/{other.name}/{self.name}", trace, stitches, self.warmup, cuts)


class Cache(NamedTuple):
    name: str
    policy: str
    level: int | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.policy}" + (f", level {self.level}" if self.level else "")


class Cell(NamedTuple):
    traffic: Traffic
    shape: str
    budget: int
    split: str

    def settings(self, cache: Cache) -> Settings:
        ratio, per_state = SPLITS[self.split]
        cost = (
            1
            + SWA_TOKEN_COST * ratio * ("swa" in self.shape)
            + STATE_COST / per_state * ("mamba" in self.shape)
        )
        tokens = int(self.budget / cost) // Settings.page * Settings.page
        return Settings(
            backend=None if cache.name == STOCK else BACKEND,
            policy=cache.policy,
            policy_config=POLICY_CONFIGS.get(cache.policy),
            server_args={CHECKPOINT_LEVEL: cache.level} if cache.level else {},
            shape=self.shape,
            tokens=tokens,
            window_tokens=int(tokens * ratio),
            states=tokens // per_state,
            environment=SAME_IN_FLIGHT,
        )


_KEY = "sglang trace requests stitch warmup shape budget split cache policy level".split()  # noqa: SIM905
_Job = tuple[Cell, Cache]
_jobs: list[_Job] = []  # forked workers inherit them, traces and all


class Results:
    """Rows are only ever appended, and the last one for a replay counts."""

    def __init__(self, path: Path, sglang: str) -> None:
        self.path, self.sglang = path, sglang
        self._rates: dict[tuple[str, ...], list[float]] = {}
        if path.exists() and path.stat().st_size:
            with path.open(newline="") as file:
                header, *rows = csv.reader(file)
            if header != [*_KEY, "hit_rates"]:
                raise ValueError(f"{path} was not written by this script. Name another file.")
            for *key, rates in filter(None, rows):
                self._rates[tuple(key)] = [float(rate) for rate in rates.split()]

    def rates(self, cell: Cell, cache: Cache) -> list[float]:
        """One for each part. Empty if it has not been replayed."""
        return self._rates.get(self._key(cell, cache), [])

    def fill(self, jobs: Iterable[_Job], processes: int, redo: Sequence[str] = ()) -> None:
        """Replay what is missing, and everything for the caches named in `redo`."""
        _jobs[:] = [
            job for job in jobs if self._key(*job) not in self._rates or job[1].name in redo
        ]
        if not _jobs:
            return
        warnings.simplefilter("ignore")  # about the missing GPU
        from unified_cache.replay import playback  # noqa: F401 (once, for all workers)
        from unified_cache.replay.engine import resolve_policy

        for cell, cache in _jobs:
            resolve_policy(cell.settings(cache))
        gc.freeze()
        with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as workers:
            replays = workers.imap_unordered(_replay, range(len(_jobs)))
            for done, (index, rates) in enumerate(replays, 1):
                cell, cache = _jobs[index]
                if rates:
                    self._append(self._key(cell, cache), rates)
                shown = " ".join(f"{rate:.1%}" for rate in rates) or "failed"
                what = cell.traffic.name, *cell[1:], cache
                print(f"{done}/{len(_jobs)}", *what, shown, file=sys.stderr)

    def _key(self, cell: Cell, cache: Cache) -> tuple[str, ...]:
        traffic = cell.traffic
        stitch = "/".join(dict.fromkeys(traffic.stitches))
        played = traffic.name, len(traffic.trace), stitch, traffic.warmup
        return tuple(map(str, (self.sglang, *played, *cell[1:], *cache[:2], cache.level or "")))

    def _append(self, key: tuple[str, ...], rates: list[float]) -> None:
        self._rates[key] = rates
        with self.path.open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow([*_KEY, "hit_rates"])
            writer.writerow([*key, " ".join(map(str, rates))])


def _replay(index: int) -> tuple[int, list[float]]:
    from unified_cache.replay.playback import play

    cell, cache = _jobs[index]
    try:
        outcome = play(cell.traffic.workload, cell.settings(cache))
    except ValueError as error:  # most likely, the pools are too small
        print(error, file=sys.stderr)
        return index, []
    return index, [round(outcome.part(*part).hit_rate, 6) for part in cell.traffic.parts]
