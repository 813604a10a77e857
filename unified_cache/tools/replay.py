"""`unified-cache replay`: play a trace against this cache and SGLang's own, and report on both."""

import json
import math
import sys
from dataclasses import replace
from typing import Unpack

import click

from unified_cache.engine import patching
from unified_cache.launch.line import Line, RefusedError
from unified_cache.names import BACKEND
from unified_cache.replay.load import MOST_SECONDS, Arrivals, Load, Sessions, usual_seconds
from unified_cache.replay.settings import CHECKPOINT_LEVEL, SHAPES, STATES_PER_REQUEST, Settings
from unified_cache.replay.step_times import StepTimes
from unified_cache.replay.traffic import one_replica, usual_concurrency
from unified_cache.tools.replay_report import Timed, print_report, replay_each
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
from unified_cache.tools.terminal import reporting_errors, sglang_kept_quiet
from unified_cache.tools.timing_options import (
    TimingOptions,
    amount_option,
    check_timing,
    step_times,
    timing_options,
)
from unified_cache.traces.workload import Workload

_STOCK = "stock"
_WITH_STORAGE = f"{BACKEND}+storage"
_WINDOW_SHARE = 0.8  # SGLang's --swa-full-tokens-ratio
_TOKENS_PER_STATE = 4096
_SET_BY_A_LAUNCH_LINE = "shape", "tokens", "window_tokens", "states", "window", "page", "chunk"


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
            report = replay_each(workload, caches, options["warmup"], clock)
            report["failures"] |= refusals
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report, caches)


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
) -> tuple[Workload, Timed | None, dict[str, Settings], dict[str, str]]:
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
            clock = Timed(_load_of(workload, options, replicas, times), times)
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
