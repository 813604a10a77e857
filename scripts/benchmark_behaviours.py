"""What each behaviour of the cache adds to the token hit rate: replays with one taken out.

The behaviours are patched out here, so the cache itself needs no switches for them. Skipping a
window's dead head is not among them: it saves work, and changes no hit.
"""

import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import click

from hit_cells import SPLITS, Cache, Cell, Traffic, trace_option
from unified_cache.core.eviction.waiting import Waiting
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.history import History
from unified_cache.core.history.usage import Usage
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.placement import AdaptivePlacement, Footprint
from unified_cache.core.tree import tier
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL
from unified_cache.names import BACKEND
from unified_cache.replay.settings import SHAPES
from unified_cache.traces.reader import read_trace

CELLS = (("swa", 3_000_000, "lean"), ("swa+mamba", 3_000_000, "lean"))
Removal = Callable[[], AbstractContextManager[Any]]


def _returning(owner: type, method: str, value: Any) -> Removal:
    return partial(patch.object, owner, method, lambda *_: value)


def _after(owner: type, method: str, extra: Callable[..., None]) -> AbstractContextManager[Any]:
    original = getattr(owner, method)

    def extended(*args: Any) -> None:
        original(*args)
        extra(*args)

    return patch.object(owner, method, extended)


@contextmanager
def _one_clock() -> Iterator[None]:
    """Whatever passes a snapshot uses it."""

    def refresh(usage: Usage, node: Node) -> None:
        while node.end:
            node.used, node = usage.clock, node.parent

    def refresh_hit(usage: Usage, _attempt: Attempt, _key: Key, node: Node) -> None:
        refresh(usage, node)

    with _after(Usage, "touch", refresh), _after(Usage, "admit", refresh_hit):
        yield


@contextmanager
def _tails_kept() -> Iterator[None]:
    """KV that leads to no resume point stays until the FULL pool is short."""
    from unified_cache.replay.engine import Engine

    drop, prune, pruning = tier.Tier.drop, tier.Tier._prune, False

    def drop_for(self: tier.Tier, point: Node, short: int | None = None) -> None:
        nonlocal pruning
        pruning = short == FULL
        if point.resumable:
            drop(self, point, short)
        else:
            self.queues[FULL].discard(point)
            prune(self, point)
        pruning = False

    def prune_unless_tail(self: tier.Tier, node: Node) -> None:
        if pruning or node.children or self.shape.resumes_anywhere:
            prune(self, node)
        else:
            self.queues[FULL].push(node)

    with (
        patch.multiple(tier.Tier, drop=drop_for, _prune=prune_unless_tail),
        patch.object(tier, "_is_free_leaf", lambda n: n.end and not (n.children or n.locks)),
        patch.object(Engine, "check_idle", lambda _: None),  # it would object to the tails
    ):
        yield


def _counts_die() -> AbstractContextManager[Any]:
    def reset(_usage: Usage, _attempt: Attempt, _key: Key, node: Node, _kind: object) -> None:
        if not node.resumable and node.record is not None:
            node.record.reuses = 0

    return _after(Usage, "checkpoint", reset)


def _forks_from_kv_only() -> AbstractContextManager[Any]:
    def forget(_usage: Usage, attempt: Attempt, *_: object) -> None:
        attempt.fork = attempt.kv_depth

    return _after(Usage, "look_up", forget)


def _snapshots_stay_locked() -> AbstractContextManager[Any]:
    from unified_cache.cache.decode import RequestWindows

    build = RequestWindows.__init__

    def locking(windows: RequestWindows, **parts: Any) -> None:
        parts["locks_snapshots"] = True
        build(windows, **parts)

    return patch.object(RequestWindows, "__init__", locking)


def _no_loans() -> AbstractContextManager[Any]:
    """A write-back host copies all KV on the way to a point, even what the device still has."""
    from unified_cache.host.tier import HostTier

    build = HostTier.__init__

    def without_lending(host: HostTier, **parts: Any) -> None:
        build(host, **parts)
        host._lends = False

    return patch.object(HostTier, "__init__", without_lending)


_late_freeing = partial(
    patch.dict, os.environ, SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS="0"
)


class Behaviour(NamedTuple):
    name: str
    policy: str
    """One that the behaviour bears on."""
    removed: Removal


BEHAVIOURS = (
    Behaviour("snapshot-clock", "lru", _one_clock),
    Behaviour("early-window-freeing", "lru", _late_freeing),
    Behaviour("tail-pruning", "lru", _tails_kept),
    Behaviour("lasting-counts", "frequency", _counts_die),
    Behaviour("early-window-freeing", "adaptive", _late_freeing),
    Behaviour("tail-pruning", "adaptive", _tails_kept),
    Behaviour("learning", "adaptive", _returning(Groups, "learn", None)),
    Behaviour("evicted-history", "adaptive", _returning(History, "recall", (0, None))),
    Behaviour("remembered-forks", "adaptive", _forks_from_kv_only),
    Behaviour("tokens-saved", "adaptive", _returning(Footprint, "saved_per_slot", 1)),
    Behaviour(
        "skipped-chunk-ends", "adaptive", _returning(AdaptivePlacement, "wants_chunk_end", True)
    ),
    Behaviour(
        "fork-or-prompt-end", "adaptive", _returning(AdaptivePlacement, "prefers_fork", True)
    ),
    Behaviour("early-unlock", "adaptive", _snapshots_stay_locked),
    Behaviour("queue-protection", "adaptive", _returning(Waiting, "protect", None)),
    Behaviour("loans", "adaptive", _no_loans),
)

_jobs: list[tuple[Behaviour, Cell]] = []  # forked workers inherit them, traces and all


def _replay(host_ratio: float | None, index: int) -> float | None:
    from unified_cache.replay.host import host_tier
    from unified_cache.replay.playback import play

    behaviour, cell = _jobs[index]
    settings = cell.settings(Cache(BACKEND, behaviour.policy))
    if host_ratio:
        settings = replace(settings, server_args=host_tier("write_back", host_ratio))
    try:
        with behaviour.removed():
            return play(cell.traffic.workload, settings, warmup=cell.traffic.warmup).hit_rate
    except ValueError as error:  # most likely, the pools are too small
        print(error, file=sys.stderr)
        return None


def report(
    behaviours: Sequence[Behaviour], cells: Sequence[Cell], host_ratio: float | None, processes: int
) -> None:
    """Print a row for each policy as it is, then the points that each removal gains or loses."""
    warnings.simplefilter("ignore")  # about the missing GPU
    from unified_cache.replay import playback  # noqa: F401 (once, for all workers)

    rows = []
    for policy in dict.fromkeys(each.policy for each in behaviours):
        rows += [Behaviour("", policy, nullcontext), *(b for b in behaviours if b.policy == policy)]
    _jobs[:] = product(rows, cells)
    names = [f"{c.traffic.name}, {c.shape}, {c.budget / 1e6:g}M, {c.split}" for c in cells]
    _print_row("Policy", "Taken out", *names)
    _print_row(*["---"] * (2 + len(cells)))
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as workers:
        replays = workers.imap(partial(_replay, host_ratio), range(len(_jobs)))
        for row in rows:
            rates = [next(replays) for _ in cells]
            if not row.name:
                whole = rates
            shown = map(_describe, rates, whole if row.name else [None] * len(cells))
            _print_row(row.policy, row.name or "nothing", *shown)


def _describe(rate: float | None, whole: float | None) -> str:
    if rate is None:
        return "does not fit"
    return f"{rate:.1%}" + ("" if whole is None else f" ({100 * (rate - whole):+.1f})")


def _print_row(*fields: str) -> None:
    print("|", " | ".join(fields), "|", flush=True)


_POSITIVE = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"max_content_width": 100})
@trace_option(required=True)
@click.option(
    "--cell",
    "cells",
    type=(click.Choice(SHAPES), _POSITIVE, click.Choice(list(SPLITS))),
    metavar="SHAPE BUDGET SPLIT",
    multiple=True,
    default=CELLS,
    show_default=True,
    help="As in benchmark_hits.py. Can be repeated.",
)
@click.option(
    "--only",
    type=click.Choice(list(dict.fromkeys(each.name for each in BEHAVIOURS))),
    multiple=True,
    help="Take out only this behaviour. Can be repeated.",
)
@click.option(
    "--write-back",
    type=click.FloatRange(min=0, min_open=True),
    metavar="RATIO",
    help="Add a write-back host tier of this many times the pools. Loans need one.",
)
@click.option("--requests", type=_POSITIVE, help="Play only this many of each trace.")
@click.option("--jobs", type=_POSITIVE, default=1, help="Replays to run at once.")
def main(
    traces: Sequence[tuple[Path, str, int]],
    cells: Sequence[tuple[str, int, str]],
    only: Sequence[str],
    write_back: float | None,
    requests: int | None,
    jobs: int,
) -> None:
    try:
        played = []
        for path, stitch, warmup in traces:
            trace = read_trace(path, limit=requests)
            traffic = Traffic(path.name.split(".")[0], trace, [stitch] * len(trace), warmup)
            played += [Cell(traffic, *cell) for cell in cells]
        chosen = [each for each in BEHAVIOURS if not only or each.name in only]
        report(chosen, played, write_back, jobs)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
