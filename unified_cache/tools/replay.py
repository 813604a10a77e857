"""`unified-cache replay`: play a trace against this cache and SGLang's own, and report on both."""

import gc
import json
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple, TypedDict, Unpack

import click
from rich.console import Console

from unified_cache.engine import patching
from unified_cache.launch.line import Line, RefusedError
from unified_cache.names import BACKEND
from unified_cache.replay.load import MOST_SECONDS, Arrivals, Load, Sessions, usual_seconds
from unified_cache.replay.outcome import Outcome, StoppedError, ceiling, check_playable
from unified_cache.replay.settings import CHECKPOINT_LEVEL, SHAPES, STATES_PER_REQUEST, Settings
from unified_cache.replay.step_times import StepTimes
from unified_cache.replay.traffic import one_replica, usual_concurrency
from unified_cache.tools.shared_options import (
    TraceOptions,
    WithLaunchLine,
    count_option,
    gpu_option,
    is_given,
    launch_line,
    load_workload,
    memory_option,
    trace_options,
)
from unified_cache.tools.terminal import (
    paragraph,
    print_table,
    progress,
    reporting_errors,
    sglang_kept_quiet,
    table,
    waiting,
)
from unified_cache.tools.timing_options import (
    TimingOptions,
    amount_option,
    check_timing,
    step_times,
    timing_options,
)
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

_STOCK = "stock"
_WITH_STORAGE = f"{BACKEND}+storage"
_WINDOW_SHARE = 0.8  # SGLang's --swa-full-tokens-ratio
_TOKENS_PER_STATE = 4096
_SET_BY_A_LAUNCH_LINE = "shape", "tokens", "window_tokens", "states", "window", "page", "chunk"

FORMAT_VERSION = 1


class _Options(TraceOptions, TimingOptions):
    memory: int | None
    shape: str
    tokens: int
    window_tokens: int | None
    states: int | None
    window: int
    page: int
    chunk: int
    concurrency: int
    policy: str | None
    policy_config: dict[str, object] | None
    stock_policy: str | None
    stock_policy_config: dict[str, object] | None
    stock_checkpoint_level: str | None
    storage: float | None
    timed: bool
    seconds: float | None


class _Clock(NamedTuple):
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


class _Report(TypedDict):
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


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    try:
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter("""give a JSON object, such as '{"threshold": 4096}'.""")


def _parse_storage(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> float | None:
    from unified_cache.plan.units import parse_bytes

    try:
        return None if text is None else math.inf if text == "unlimited" else parse_bytes(text)
    except ValueError as error:
        raise click.BadParameter(f"{error} Or give 'unlimited'.") from None


@click.command(cls=WithLaunchLine)
@memory_option(required=False)
@gpu_option
@click.option(
    "--shape",
    type=click.Choice(SHAPES),
    default="swa+mamba",
    help="The kinds of layer beside full attention. Default: swa+mamba.",
)
@count_option("--tokens", "Size of the FULL pool.", 1_000_000)
@count_option("--window-tokens", f"Size of the SWA pool. Default: {_WINDOW_SHARE} of --tokens.")
@count_option(
    "--states", f"Size of the mamba pool. Default: one per {_TOKENS_PER_STATE} of --tokens."
)
@count_option("--window", "Tokens in the sliding window.", Settings.window)
@count_option("--page", "SGLang's --page-size.", Settings.page)
@count_option("--chunk", "SGLang's --chunked-prefill-size.", Settings.chunk)
@count_option("--concurrency", "Requests in flight.", Settings.max_running)
@click.option("--policy", metavar="NAME", help="This cache's policy. Default: as in a server.")
@click.option("--policy-config", metavar="JSON", callback=_json_object, help="Its options.")
@click.option("--stock-policy", metavar="NAME", help="Stock's policy. Default: lru.")
@click.option("--stock-policy-config", metavar="JSON", callback=_json_object, help="Its options.")
@click.option(
    "--stock-checkpoint-level",
    type=click.Choice(["2", "3"]),
    help="Stock's --hybrid-cache-checkpoints-level, on SGLang 1.0.1. Default: 2.",
)
@click.option(
    "--storage",
    metavar="SIZE",
    callback=_parse_storage,
    help="Also replay this cache with a store of this size for each GPU, or 'unlimited'.",
)
@click.option("--timed", is_flag=True, help="Play on a simulated clock, at the trace's own times.")
@timing_options(
    sessions="Play on a simulated clock, with N conversations that each wait for their reply.",
    rate="Play on a simulated clock, at so many requests a second.",
)
@amount_option(
    "--seconds",
    "SECONDS",
    "How long sessions are measured. Default: 24 turns, or more if they take long to join.",
)
@click.option("--only", type=click.Choice([BACKEND, _STOCK]), help="Replay one of the caches.")
@trace_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def replay(only: str | None, as_json: bool, **options: Unpack[_Options]) -> None:
    """Play TRACE through SGLang's scheduler and pools, against this cache and against stock's.

    It needs no model and no GPU. TRACE is files, folders, or - for standard input: a recording,
    SGLang's own request logs, a gateway's or a benchmark's, or a Mooncake or WEKA trace.

    With --memory and a launch line's flags after --, each cache gets the pools that a server would
    give it. Without them, --shape and the sizes describe the pools.

    With --timed, --rate or --sessions, it also gives throughput and time to first token.

    Exits with 2 if the trace or a setting is at fault.
    """
    with reporting_errors():
        names = [only] if only else [BACKEND, _STOCK]
        line = _launch_line(options)
        _check_clock(options, line)
        pools = None if line else _settings_of_options(options)
        if options["storage"] is not None and only == _STOCK:
            raise ValueError("--storage is played for this cache only. Remove it, or --only.")
        if options["storage"] not in (None, math.inf) and not line:
            raise ValueError(
                "--storage with a size needs a model's bytes. Give --memory and a launch line,"
                " or --storage unlimited."
            )
        workload = load_workload(options)
        with patching.environment(line.variables if line else {}):
            served = dict.fromkeys(names, pools) if pools else {}
            refusals: dict[str, str] = {}
            clock = None
            if line:
                workload, clock, served, refusals = _of_line(names, line, workload, options)
            caches = {name: _with_policy(name, served[name], options) for name in served}
            if options["storage"] is not None and BACKEND in caches:
                caches[_WITH_STORAGE] = replace(caches[BACKEND], storage_bytes=options["storage"])
            report = _replay_each(workload, caches, options["warmup"], clock)
            report["failures"] |= refusals
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report, caches)


def _launch_line(options: _Options) -> Line | None:
    line = launch_line()
    if bool(line) != (options["memory"] is not None):
        raise ValueError("give both --memory and, after --, SGLang's flags with --model-path.")
    for name in _SET_BY_A_LAUNCH_LINE if line else ():
        if is_given(name):
            raise ValueError(f"the launch line settles --{name.replace('_', '-')}. Remove that.")
    return line


def _is_timed(options: _Options) -> bool:
    return bool(options["timed"] or options["sessions"] or options["rate"])


def _check_clock(options: _Options, line: Line | None) -> None:
    check_timing(options)
    if not _is_timed(options):
        if options["prefill_rate"]:
            raise ValueError(
                "step times need a simulated clock. Add --timed, --rate or --sessions."
            )
    elif line is None:
        raise ValueError("a simulated clock needs --memory and, after --, a launch line.")
    elif is_given("concurrency"):
        raise ValueError("on a simulated clock, the load decides what runs. Remove --concurrency.")
    if options["sessions"] and options["warmup"]:
        raise ValueError("sessions warm up by the clock. Remove --warmup.")
    if is_given("seconds") and not options["sessions"]:
        raise ValueError("--seconds needs --sessions.")
    if (options["seconds"] or 0) > MOST_SECONDS:
        raise ValueError(f"--seconds may be {MOST_SECONDS:,} at most.")


def _load_of(workload: Workload, options: _Options, replicas: int, times: StepTimes) -> Load:
    """One replica's part of what the options give for the whole server."""
    if sessions := options["sessions"]:
        own = -(-sessions // replicas)
        return Sessions(workload, own, options["seconds"] or usual_seconds(workload, own, times))
    return Arrivals(workload, options["rate"] and options["rate"] / replicas, options["warmup"])


def _of_line(
    names: list[str], line: Line, workload: Workload, options: _Options
) -> tuple[Workload, _Clock | None, dict[str, Settings], dict[str, str]]:
    """Work out the pools that a server with this launch line would give each cache.

    Returns one replica's share of the workload, its clock, each cache's settings, and a sentence
    for each cache with which the server would not start. If that is the first cache, raises
    RefusedError.
    """
    assert options["memory"] is not None
    with sglang_kept_quiet():
        from unified_cache.launch.dry_run import with_config_file
        from unified_cache.launch.facts import read_facts
        from unified_cache.launch.serving import differences, serving

        flags, served, refusals = with_config_file(line).flags, dict[str, Settings](), {}
        notes = differences(flags, workload.longest)
        asked = options["concurrency"] if is_given("concurrency") else usual_concurrency(workload)
        replicas, clock = read_facts(flags, []).replicas, None
        workload, concurrency, more = one_replica(workload, asked, replicas)
        if _is_timed(options):
            times = step_times(options, flags)
            clock = _Clock(_load_of(workload, options, replicas, times), times)
            concurrency = clock.load.concurrency
        for name in names:
            cache = BACKEND if name == BACKEND else None
            try:
                served[name], _, has_storage = serving(flags, options["memory"], concurrency, cache)
            except RefusedError as refusal:
                if not served:
                    raise
                refusals[name] = f"{name} would not start: {' '.join(refusal.reasons)}"
    if has_storage:
        options["storage"] = options["storage"] or math.inf
    if options["stock_checkpoint_level"] and not served[names[0]].has_state:
        raise ValueError("--stock-checkpoint-level needs a model with mamba states.")
    for note in (*notes, *more):
        print(f"warning: {note}", file=sys.stderr)
    return workload, clock, served, refusals


def _settings_of_options(options: _Options) -> Settings:
    """Without a launch line, --shape and the sizes describe the pools of both caches."""
    tokens, shape = options["tokens"], options["shape"]
    for name, layer in (
        ("window_tokens", "swa"),
        ("states", "mamba"),
        ("stock_checkpoint_level", "mamba"),
    ):
        if options.get(name) and layer not in shape:
            raise ValueError(f"--{name.replace('_', '-')} needs a --shape with {layer}.")
    return Settings(
        shape=shape,
        tokens=tokens,
        window_tokens=options["window_tokens"] or int(tokens * _WINDOW_SHARE),
        states=options["states"]
        or max(STATES_PER_REQUEST * options["concurrency"], tokens // _TOKENS_PER_STATE),
        window=options["window"],
        page=options["page"],
        chunk=options["chunk"],
        max_running=options["concurrency"],
    )


def _with_policy(name: str, pools: Settings, options: _Options) -> Settings:
    """One cache's settings. --policy and the like override what a launch line says."""
    policy, config = options["policy"], options["policy_config"]
    if name == _STOCK:
        policy, config = options["stock_policy"], options["stock_policy_config"]
        pools = replace(pools, backend=None)
        if level := options["stock_checkpoint_level"]:
            pools = replace(pools, server_args={**pools.server_args, CHECKPOINT_LEVEL: int(level)})
    if policy is None and config is None:
        return pools
    return replace(pools, policy=policy or pools.policy, policy_config=config)


def _replay_each(
    workload: Workload, caches: Mapping[str, Settings], warmup: int, clock: _Clock | None
) -> _Report:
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
    title: str, workload: Workload, settings: Settings, warmup: int, clock: _Clock | None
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


def _print_report(report: _Report, caches: Mapping[str, Settings]) -> None:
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
