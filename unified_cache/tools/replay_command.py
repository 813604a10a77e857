"""The options of `unified-cache replay`."""

import json
import sys
from dataclasses import replace
from typing import Unpack

import click
from click.core import ParameterSource

from unified_cache.names import BACKEND
from unified_cache.replay.settings import CHECKPOINT_LEVEL, SHAPES, STATES_PER_REQUEST, Settings
from unified_cache.tools.trace_options import (
    TraceOptions,
    count_option,
    load_workload,
    memory_option,
    trace_options,
)
from unified_cache.traces.trace import printable
from unified_cache.traces.workload import Workload

_STOCK = "stock"
_WINDOW_SHARE = 0.8  # SGLang's --swa-full-tokens-ratio
_TOKENS_PER_STATE = 4096
_LAUNCH_LINE = "launch_line"
_SET_BY_A_LAUNCH_LINE = "shape", "tokens", "window_tokens", "states", "window", "page", "chunk"


class _Options(TraceOptions):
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


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    try:
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter("""give a JSON object, such as '{"threshold": 4096}'.""")


class _ReplayCommand(click.Command):
    """Click would take what follows -- for more traces."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        flags = args[at + 1 :]
        has_memory = any(word.partition("=")[0] == "--memory" for word in args[:at])
        if has_memory or (len(flags) > 1 and flags[0].startswith("--")):
            ctx.meta[_LAUNCH_LINE], args = flags, args[:at]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- SGLANG_FLAGS]"]


@click.command(cls=_ReplayCommand, short_help="Compare hit rates with stock SGLang's on a trace.")
@memory_option(required=False)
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
@click.option("--only", type=click.Choice([BACKEND, _STOCK]), help="Replay one of the caches.")
@trace_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def replay(only: str | None, as_json: bool, **options: Unpack[_Options]) -> None:
    """Play TRACE through SGLang's scheduler and pools, against this cache and against stock's.

    It needs no model and no GPU. TRACE is a file, a folder, or - for standard input. It holds
    Mooncake lines, WEKA conversations or OpenAI-style requests, plain or gzipped.

    With --memory and a launch line's flags after --, each cache gets the pools that a server would
    give it. Without them, --shape and the sizes describe the pools.

    Exits with 2 if the trace or a setting is at fault.
    """
    from unified_cache.tools.replay import compare, print_table

    try:
        names = [only] if only else [BACKEND, _STOCK]
        flags = _launch_line(options)
        pools = None if flags else _pools(options)
        workload = load_workload(options)
        caches = {
            name: _with_policy(name, pools or _served(name, flags, workload, options), options)
            for name in names
        }
        report = compare(workload, caches, options["warmup"])
    except ValueError as error:
        print("error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report, caches)


def _launch_line(options: _Options) -> list[str]:
    context = click.get_current_context()
    flags: list[str] = context.meta.get(_LAUNCH_LINE, [])
    if bool(flags) != (options["memory"] is not None):
        raise ValueError("give both --memory and, after --, SGLang's flags with --model-path.")
    for name in _SET_BY_A_LAUNCH_LINE if flags else ():
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise ValueError(f"the launch line settles --{name.replace('_', '-')}. Remove that.")
    return flags


def _served(name: str, flags: list[str], workload: Workload, options: _Options) -> Settings:
    from unified_cache.tools.replay import sglang_kept_quiet

    assert options["memory"] is not None
    with sglang_kept_quiet():
        from unified_cache.plan.serving import serving

        cache = BACKEND if name == BACKEND else None
        memory, concurrency = options["memory"], options["concurrency"]
        settings, notes = serving(flags, memory, concurrency, cache, workload.longest)
    if options["stock_checkpoint_level"] and not settings.has_state:
        raise ValueError("--stock-checkpoint-level needs a model with mamba states.")
    for note in notes:
        print(f"warning: for {name}, {note}", file=sys.stderr)
    return settings


def _pools(options: _Options) -> Settings:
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
    """The command's own options win over a launch line's."""
    policy, config = options["policy"], options["policy_config"]
    if name == _STOCK:
        policy, config = options["stock_policy"], options["stock_policy_config"]
        pools = replace(pools, backend=None)
        if level := options["stock_checkpoint_level"]:
            pools = replace(pools, server_args={**pools.server_args, CHECKPOINT_LEVEL: int(level)})
    if policy is None and config is None:
        return pools
    return replace(pools, policy=policy or pools.policy, policy_config=config)
