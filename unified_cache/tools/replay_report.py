"""Plays each cache of `unified-cache replay`, and gives the figures as JSON or as tables."""

import gc
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple, TypedDict

from rich.console import Console

from unified_cache.replay.load import Load
from unified_cache.replay.outcome import Outcome, StoppedError, ceiling, check_playable
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings
from unified_cache.replay.step_times import StepTimes
from unified_cache.tools.terminal import (
    paragraph,
    print_table,
    progress,
    sglang_kept_quiet,
    table,
    waiting,
)
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

FORMAT_VERSION = 1


class Timed(NamedTuple):
    """For a replay on a simulated clock."""

    load: Load
    times: StepTimes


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
    shared: bool
    mean_running: float
    storage: _Storage | None
    timing: dict[str, Any] | None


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
    clock: dict[str, object] | None
    ceiling: dict[str, float]
    caches: dict[str, _Result]
    failures: dict[str, str]
    """For each cache that has no result, a sentence that says why."""


def replay_each(
    workload: Workload, caches: Mapping[str, Settings], warmup: int, clock: Timed | None
) -> Report:
    """Replay the workload once for each cache. They differ only in backend, policy and sizes.

    The first cache must serve the whole trace, and gives the report's `settings`. If another one
    fails, that goes into the report's `failures`.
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
            from unified_cache.replay.engine import resolve_policy
        gc.freeze()  # a garbage collection over SGLang's modules would be timed as the cache's work
        policies = {name: resolve_policy(settings) for name, settings in caches.items()}
        for name, settings in caches.items():
            try:
                outcome = _play(f"Replaying {name}", workload, settings, warmup, clock)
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
        "clock": clock
        and {"simulated": True, "step_times": clock.times.source, **clock.load.as_json()},
        "ceiling": {"hit_rate": best.hit_rate, "hit_tokens": sum(best.hits)},
        "caches": results,
        "failures": failures,
    }


def _play(
    title: str, workload: Workload, settings: Settings, warmup: int, clock: Timed | None
) -> Outcome:
    from unified_cache.replay.playback import play
    from unified_cache.replay.timed import play_timed

    if clock is None:
        with progress(title, len(workload)) as advance:
            return play(workload, settings, warmup=warmup, timed=True, advance=advance)
    with progress(f"{title}, percent", 100) as advance:
        return play_timed(clock.load, settings, clock.times, times_the_cache=True, advance=advance)


def _result(policy: str, settings: Settings, outcome: Outcome, best: Outcome) -> _Result:
    possible = sum(best.hits) if outcome.ceiling_hits is None else outcome.ceiling_hits
    return {
        "policy": policy,
        "policy_config": settings.policy_config,
        "checkpoint_level": settings.server_args.get(CHECKPOINT_LEVEL),
        "hit_rate": outcome.hit_rate,
        "hit_tokens": sum(outcome.hits),
        "computed_tokens": outcome.computed,
        "recomputed_tokens": max(possible - sum(outcome.hits), 0),
        "miss_tokens": outcome.misses,
        "cache_cpu_us_per_request": round((outcome.cache_seconds or 0) * 1e6 / len(outcome.hits)),
        "pools": _pools(settings),
        "shared": settings.shared,
        "mean_running": round(outcome.mean_running or 0, 1),
        "storage": _storage(settings, outcome),
        "timing": outcome.timing.as_json() if outcome.timing else None,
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


def print_report(report: Report, caches: Mapping[str, Settings]) -> None:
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
            _print_misses(
                name, result["miss_tokens"], result["hit_tokens"] + result["computed_tokens"]
            )
    rows = [_row(name, result) for name, result in report["caches"].items()]
    rows += [[name, "", "failed"] for name in report["failures"]]
    if not (report["clock"] or {}).get("sessions"):  # they play other turns than the trace's own
        rows.append(["ceiling", "", f"{report['ceiling']['hit_rate']:.1%}", "0"])
    figures = "Hit rate", "Recomputed", "Running", "CPU per request"
    Console(markup=False, highlight=False).print(table(["Cache", "Policy"], figures, rows))
    if report["clock"] is not None:
        _print_timings(report["caches"], report["clock"])
    for failure in report["failures"].values():
        print(f"\n{paragraph(failure)}")
    for result in report["caches"].values():
        if (stored := result["storage"]) is not None:
            print(f"\nFrom storage: {stored['hit_tokens']:,} tokens, the warm-up included.")
            if stored["written_bytes"] is not None:
                read, written = (stored["read_bytes"] or 0) / 2**30, stored["written_bytes"] / 2**30
                print(f"Each GPU read {read:,.1f} GiB and wrote {written:,.1f} GiB.")


def _print_timings(results: Mapping[str, _Result], clock: Mapping[str, object]) -> None:
    rows = [
        [
            name,
            f"{timing['requests_per_second']:,.3f}",
            *(f"{seconds:,.2f} s" for seconds in timing["ttft_seconds"].values()),
        ]
        for name, result in results.items()
        if (timing := result["timing"])
    ]
    print_table(["Cache"], ["Requests a second", "Median TTFT", "90th", "99th", "Longest"], rows)
    print()
    print(paragraph(f"Time is simulated, with step times from {clock['step_times']}."))


def _row(cache: str, result: _Result) -> list[str]:
    level = result["checkpoint_level"]
    return [
        cache,
        result["policy"] + (f", level {level}" if level else ""),
        f"{result['hit_rate']:.1%}",
        f"{result['recomputed_tokens']:,}",
        f"{result['mean_running']:.1f}",
        f"{result['cache_cpu_us_per_request']:,} us",
    ]


def _print_misses(cache: str, misses: Mapping[str, int], prompt_tokens: int) -> None:
    rows = ([why, f"{tokens:,}", f"{tokens / prompt_tokens:.1%}"] for why, tokens in misses.items())
    reasons = table([f"Why {cache} missed"], ["Tokens", "Of the prompts"], rows)
    Console(markup=False, highlight=False).print(reasons)
    print()
