"""The options of `unified-cache replay`."""

import json
import sys
from dataclasses import replace
from typing import Unpack

import click

from unified_cache.names import BACKEND
from unified_cache.replay.outcome import STATES_PER_REQUEST
from unified_cache.replay.settings import CHECKPOINT_LEVEL, SHAPES, Settings
from unified_cache.tools.trace_options import (
    TraceOptions,
    count_option,
    load_workload,
    trace_options,
)

_STOCK = "stock"
_WINDOW_SHARE = 0.8  # SGLang's --swa-full-tokens-ratio
_TOKENS_PER_STATE = 4096


class _Options(TraceOptions):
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


@click.command(short_help="Compare hit rates with stock SGLang's on a trace.")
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

    Exits with 2 if the trace or a setting is at fault.
    """
    from unified_cache.tools.replay import compare, print_table

    try:
        pools = _pools(options)
        caches = {
            name: settings
            for name, settings in _caches(pools, options).items()
            if only in (None, name)
        }
        report = compare(load_workload(options), caches, options["warmup"])
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report, pools)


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


def _caches(pools: Settings, options: _Options) -> dict[str, Settings]:
    level = options["stock_checkpoint_level"]
    return {
        BACKEND: replace(pools, policy=options["policy"], policy_config=options["policy_config"]),
        _STOCK: replace(
            pools,
            backend=None,
            policy=options["stock_policy"],
            policy_config=options["stock_policy_config"],
            server_args={CHECKPOINT_LEVEL: int(level)} if level else {},
        ),
    }
