"""Token hit rate against stock's lru, on generated traffic. Exits with 1 if it is too far behind.

\b
habits  Named habits of clients. At most half a point behind.
mixes   Random mixes of habits, pools and changes of traffic. At most two points behind.
"""

import gc
import multiprocessing
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import NamedTuple

import click

from habit_cases import CASES
from mixes import draw_mix, hit_rates
from unified_cache.replay.settings import Settings

HABIT_SLACK, MIX_SLACK = 0.005, 0.02
_WRITE_POLICIES = "write_through", "write_through_selective", "write_back"


class Result(NamedTuple):
    name: str
    ours: float
    stock: float
    wanted: float

    @property
    def holds(self) -> bool:
        return self.ours >= self.wanted


def play_habit(name: str, seed: int, host: str | None = None) -> Result:
    case = CASES[name]
    ours, stock = hit_rates(case.texts(seed), _with_host(case.settings, host), case.warmup)
    return Result(f"{name}, seed {seed}", ours, stock, max(stock - HABIT_SLACK, case.least))


def play_mix(seed: int, host: str | None = None) -> Result:
    mix = draw_mix(seed)
    ours, stock = hit_rates(mix.texts(), _with_host(mix.settings, host))
    return Result(f"{seed}: {mix}", ours, stock, stock - MIX_SLACK)


def _with_host(settings: Settings, write_policy: str | None) -> Settings:
    from unified_cache.replay.host import host_tier

    return replace(settings, server_args=host_tier(write_policy)) if write_policy else settings


def play_all(plays: Iterable[partial[Result]], processes: int) -> Iterator[Result]:
    warnings.simplefilter("ignore")  # about the missing GPU
    from unified_cache.replay import playback  # noqa: F401 (once, for all workers)

    gc.freeze()
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as workers:
        yield from workers.imap(partial.__call__, plays)


@click.command(help=__doc__, context_settings={"max_content_width": 100, "show_default": True})
@click.argument("traffic", type=click.Choice(["habits", "mixes"]))
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The first one.")
@click.option("--seeds", type=click.IntRange(min=1), default=1, help="How many to play.")
@click.option(
    "--host",
    type=click.Choice(_WRITE_POLICIES),
    help="Give both caches a host tier with this write policy, twice the size of their pools.",
)
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Replays to run at once.")
def main(traffic: str, seed: int, seeds: int, host: str | None, jobs: int) -> None:
    chosen = range(seed, seed + seeds)
    if traffic == "habits":
        plays = [partial(play_habit, name, each, host) for name in CASES for each in chosen]
    else:
        plays = [partial(play_mix, each, host) for each in chosen]
    print("| Traffic | This cache | Stock | Points |\n| --- | --- | --- | --- |")
    leads, behind = [], 0
    for result in play_all(plays, jobs):
        leads.append(100 * (result.ours - result.stock))
        behind += not result.holds
        verdict = f"{leads[-1]:+.1f}" + ("" if result.holds else f", wanted {result.wanted:.1%}")
        print(f"| {result.name} | {result.ours:.1%} | {result.stock:.1%} | {verdict} |", flush=True)
    print(
        f"\n{len(leads) - behind} of {len(leads)} hold. In points, the mean is {mean(leads):+.1f}, "
        f"the worst {min(leads):+.1f} and the best {max(leads):+.1f}."
    )
    sys.exit(bool(behind))


if __name__ == "__main__":
    main()
