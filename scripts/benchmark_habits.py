"""Token hit rate against stock's lru, on generated traffic. Exits with 1 if it is too far behind.

\b
habits  Named habits of clients. At most half a point behind.
mixes   Random mixes of habits, pools and changes of traffic. At most two points behind.
        With --line, each cache has its own defaults, and this one must run 0.95 of stock's batch.
"""

import gc
import multiprocessing
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import NamedTuple

import click

from habit_cases import CASES
from habits import Text
from hit_cells import SAME_IN_FLIGHT
from mixes import as_stock, draw_mix, play
from unified_cache.replay.settings import Settings

HABIT_SLACK, MIX_SLACK = 0.005, 0.02
LEAST_BATCH = 0.95
_WRITE_POLICIES = "write_through", "write_through_selective", "write_back"


class Result(NamedTuple):
    name: str
    ours: float
    stock: float
    batch: float
    """This cache's running requests, as a share of stock's."""
    wanted: float = 0

    @property
    def holds(self) -> bool:
        return self.ours >= self.wanted


def compare(name: str, texts: Sequence[Text], sides: Iterable[Settings], warmup: int = 0) -> Result:
    """The sides are this cache's settings and then stock's."""
    prompts = sum(len(prompt) for prompt, _ in texts[warmup:])
    ours, stock = (play(texts, side) for side in sides)
    rates = (sum(side.hits[warmup:]) / prompts for side in (ours, stock))
    return Result(name, next(rates), next(rates), ours.running / stock.running)


def play_habit(name: str, seed: int, host: str | None = None) -> Result:
    case = CASES[name]
    ours = _with_host(case.settings, host)
    result = compare(f"{name}, seed {seed}", case.texts(seed), (ours, as_stock(ours)), case.warmup)
    return result._replace(wanted=max(result.stock - HABIT_SLACK, case.least))


def play_mix(seed: int, host: str | None = None, lines: Sequence[str] = ()) -> Result:
    mix = draw_mix(seed, lines)
    sides = (_with_host(side, host) for side in (mix.settings, mix.stock))
    sides = (replace(side, environment=SAME_IN_FLIGHT) if lines else side for side in sides)
    result = compare(f"{seed}: {mix}", mix.texts(), sides)
    return result._replace(wanted=result.stock - MIX_SLACK)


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
@click.option(
    "--line",
    "lines",
    multiple=True,
    metavar="FLAGS",
    help="A launch line with --model-path, in quotes. Each mix draws one, and a memory.",
)
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Replays to run at once.")
def main(
    traffic: str, seed: int, seeds: int, host: str | None, lines: Sequence[str], jobs: int
) -> None:
    if lines and (host or traffic == "habits"):
        raise click.UsageError("--line is for mixes, and takes the place of --host.")
    chosen = range(seed, seed + seeds)
    if traffic == "habits":
        plays = [partial(play_habit, name, each, host) for name in CASES for each in chosen]
    else:
        plays = [partial(play_mix, each, host, lines) for each in chosen]
    print("| Traffic | This cache | Stock | Points | Batch |\n" + "| --- " * 5 + "|")
    leads, behind = [], 0
    for result in play_all(plays, jobs):
        leads.append(100 * (result.ours - result.stock))
        behind += not result.holds or (bool(lines) and result.batch < LEAST_BATCH)
        verdict = f"{leads[-1]:+.1f}" + ("" if result.holds else f", wanted {result.wanted:.1%}")
        rates = f"{result.ours:.1%} | {result.stock:.1%}"
        print(f"| {result.name} | {rates} | {verdict} | {result.batch:.2f} |", flush=True)
    print(
        f"\n{len(leads) - behind} of {len(leads)} hold. In points, the mean is {mean(leads):+.1f}, "
        f"the worst {min(leads):+.1f} and the best {max(leads):+.1f}."
    )
    sys.exit(bool(behind))


if __name__ == "__main__":
    main()
