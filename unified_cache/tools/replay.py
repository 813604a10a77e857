"""`unified-cache replay`: play a trace against this cache and SGLang's own, and report on both."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from itertools import count
from typing import TypedDict

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from unified_cache.replay.outcome import Outcome, StoppedError, ceiling, check_playable
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings
from unified_cache.tools.terminal import paragraph, sglang_kept_quiet, waiting
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

FORMAT_VERSION = 1
_LOG_LINES = 5


class _Pools(TypedDict):
    tokens: int
    window_tokens: int | None
    states: int | None


class _Storage(TypedDict):
    hit_tokens: int
    read_bytes: int | None
    written_bytes: int | None


class _Result(TypedDict):
    policy: str
    policy_config: Mapping[str, object] | None
    checkpoint_level: object
    hit_rate: float
    hit_tokens: int
    computed_tokens: int
    recomputed_tokens: int
    miss_tokens: Mapping[str, int] | None
    cache_cpu_us_per_request: int
    pools: _Pools
    mean_running: float
    storage: _Storage | None


class _Played(TypedDict):
    stitch: object
    warmup: int
    requests: int
    prompt_tokens: int


class Report(TypedDict):
    """What --json prints."""

    format_version: int
    versions: dict[str, str]
    trace: _Played
    settings: dict[str, object]
    ceiling: dict[str, float]
    caches: dict[str, _Result]
    failures: dict[str, str]
    """For each cache that has no result, a sentence that says why."""


def compare(workload: Workload, caches: Mapping[str, Settings], warmup: int) -> Report:
    """Replay for each of the caches, which differ only in backend, policy and sizes. The
    report's `settings` are those of the first, which must serve the trace. The others may fail.
    """
    pools, *others = caches.values()
    check_playable(workload, pools, warmup)
    for settings in others:
        with suppress(TraceError):  # its replay will report that
            check_playable(workload, settings, warmup)
    best = ceiling(workload, pools.page, warmup)
    results: dict[str, _Result] = {}
    failures = {}
    with sglang_kept_quiet():
        with waiting("Loading SGLang"):
            from unified_cache.replay.playback import play
            from unified_cache.replay.policies import resolve_policy
        gc.freeze()  # or a collection that walks SGLang's modules is timed as the cache's work
        policies = {name: resolve_policy(settings) for name, settings in caches.items()}
        for name, settings in caches.items():
            try:
                with _progress(f"Replaying {name}", len(workload)) as advance:
                    outcome = play(workload, settings, warmup=warmup, timed=True, advance=advance)
            except ValueError as error:
                if not results:
                    raise
                fate = "would have stopped" if isinstance(error, StoppedError) else "has no result"
                failures[name] = f"{name} {fate}: {error}"
            else:
                results[name] = _result(policies[name], settings, outcome, best)
    return {
        "format_version": FORMAT_VERSION,
        "versions": {
            "sglang": sys.modules["sglang"].__version__,
            "unified-cache": version("sglang-unified-cache"),
        },
        "trace": {
            "stitch": workload.stitch,
            "warmup": warmup,
            "requests": len(best.prompts),
            "prompt_tokens": sum(best.prompts),
        },
        "settings": {
            "shape": pools.shape,
            **_pools(pools),
            "window": pools.window if pools.has_window else None,
            "page": pools.page,
            "chunk": pools.chunk,
            "concurrency": pools.max_running + pools.queued,
            "shared": pools.shared,
        },
        "ceiling": {"hit_rate": best.hit_rate, "hit_tokens": sum(best.hits)},
        "caches": results,
        "failures": failures,
    }


def _result(policy: str, settings: Settings, outcome: Outcome, best: Outcome) -> _Result:
    return {
        "policy": policy,
        "policy_config": settings.policy_config,
        "checkpoint_level": settings.server_args.get(CHECKPOINT_LEVEL),
        "hit_rate": outcome.hit_rate,
        "hit_tokens": sum(outcome.hits),
        "computed_tokens": outcome.computed,
        "recomputed_tokens": outcome.computed - best.computed,
        "miss_tokens": outcome.misses,
        "cache_cpu_us_per_request": round((outcome.cache_seconds or 0) * 1e6 / len(outcome.hits)),
        "pools": _pools(settings),
        "mean_running": round(outcome.mean_running or 0, 1),
        "storage": _storage(settings, outcome),
    }


def _storage(settings: Settings, outcome: Outcome) -> _Storage | None:
    if (totals := outcome.storage) is None:
        return None
    is_sized = settings.slot_bytes is not None
    return {
        "hit_tokens": totals["hits"],
        "read_bytes": totals["read"] if is_sized else None,
        "written_bytes": totals["written"] if is_sized else None,
    }


def _pools(settings: Settings) -> _Pools:
    return {
        "tokens": settings.tokens,
        "window_tokens": settings.window_tokens if settings.has_window else None,
        "states": settings.states if settings.has_state else None,
    }


def print_table(report: Report, caches: Mapping[str, Settings]) -> None:
    trace = report["trace"]
    after = f" after a warm-up of {trace['warmup']:,}" if trace["warmup"] else ""
    print(f"{trace['requests']:,} requests{after}, {trace['prompt_tokens']:,} prompt tokens")
    pools = {name: settings.describe_pools() for name, settings in caches.items()}
    if len(set(pools.values())) == 1:
        print(f"SGLang {report['versions']['sglang']}, {pools.popitem()[1]}\n")
    else:
        print(f"SGLang {report['versions']['sglang']}")
        print("".join(f"{name}: {sizes}\n" for name, sizes in pools.items()))
    for name, result in report["caches"].items():
        if result["miss_tokens"] is not None:
            _print_misses(name, result["miss_tokens"], trace["prompt_tokens"])
    table = Table("Cache", "Policy", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Hit rate", "Recomputed", "Running", "CPU per request"):
        table.add_column(heading, justify="right")
    for name, result in report["caches"].items():
        level = result["checkpoint_level"]
        table.add_row(
            name,
            result["policy"] + (f", level {level}" if level else ""),
            f"{result['hit_rate']:.1%}",
            f"{result['recomputed_tokens']:,}",
            f"{result['mean_running']:.1f}",
            f"{result['cache_cpu_us_per_request']:,} us",
        )
    for name in report["failures"]:
        table.add_row(name, "", "failed")
    table.add_row("ceiling", "", f"{report['ceiling']['hit_rate']:.1%}", "0")
    Console(markup=False, highlight=False).print(table)
    for failure in report["failures"].values():
        print(f"\n{paragraph(failure)}")
    for result in report["caches"].values():
        if (stored := result["storage"]) is not None:
            print(f"\nFrom storage: {stored['hit_tokens']:,} tokens, the warm-up included.")
            if stored["written_bytes"] is not None:
                read, written = (stored["read_bytes"] or 0) / 2**30, stored["written_bytes"] / 2**30
                print(f"Each GPU read {read:,.1f} GiB and wrote {written:,.1f} GiB.")


def _print_misses(cache: str, misses: Mapping[str, int], prompt_tokens: int) -> None:
    table = Table(f"Why {cache} missed", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Tokens", "Of the prompts"):
        table.add_column(heading, justify="right")
    for reason, tokens in misses.items():
        table.add_row(reason, f"{tokens:,}", f"{tokens / prompt_tokens:.1%}")
    Console(markup=False, highlight=False).print(table)
    print()


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a few lines in a log."""
    console, done = Console(stderr=True), count(1)
    step = max(1, total // (100 if console.is_interactive else _LOG_LINES))
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Drawn between the cache's calls: a drawing thread's time would be counted as the cache's.
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task(title, total=total)

    def advance() -> None:
        if (completed := next(done)) % step and completed < total:
            return
        if console.is_interactive:
            bar.update(task, completed=completed, refresh=True)
        else:
            console.out(f"{title}: {completed}/{total}", highlight=False)

    with bar if console.is_interactive else nullcontext():
        yield advance
