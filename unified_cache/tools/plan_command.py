"""The options of `unified-cache plan`."""

import os
import sys
from pathlib import Path
from typing import Unpack

import click

from unified_cache.replay.settings import STRATEGIES, Settings
from unified_cache.tools.plan_options import PlanOptions
from unified_cache.tools.trace_options import Decorator, count_option, memory_option, trace_options
from unified_cache.traces.trace import printable

_STATE_DTYPES = ("float32", "bfloat16", "float16")


def _model(_context: click.Context, _option: click.Parameter, name: str) -> str:
    if not name.strip():
        raise click.BadParameter("give a Hugging Face name or a model folder.")
    return name


def _report(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Found out now, and not after minutes of replays."""
    if path is None:
        return None
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter("name a file in a folder that exists.")
    if not path.exists() and not os.access(path.parent, os.W_OK):
        raise click.BadParameter("its folder is not writable.")
    return path


def _sglang_choice(flag: str, choices: tuple[str, ...], default: str | None = "auto") -> Decorator:
    text = f"SGLang's {flag}. Default: {default or 'from the config'}."
    return click.option(flag, type=click.Choice(choices), default=default, help=text)


@click.command(short_help="Choose pool sizes for a model and a trace.")
@click.option(
    "--model",
    required=True,
    metavar="NAME_OR_FOLDER",
    callback=_model,
    help="A Hugging Face name or a folder. Only its config is read.",
)
@memory_option(required=True)
@count_option("--tp", "SGLang's --tp-size.", 1)
@_sglang_choice("--dtype", ("auto", *_STATE_DTYPES))
@_sglang_choice("--kv-cache-dtype", ("auto", "bf16", "fp8_e4m3", "fp8_e5m2"))
@_sglang_choice("--mamba-ssm-dtype", _STATE_DTYPES, None)
@_sglang_choice("--mamba-radix-cache-strategy", STRATEGIES, Settings.strategy)
@click.option("--trust-remote-code", is_flag=True, help="Run the model's code to read its config.")
@count_option("--page", "SGLang's --page-size.", Settings.page)
@count_option("--chunk", "SGLang's --chunked-prefill-size.", Settings.chunk)
@count_option("--concurrency", "Requests in flight.", Settings.max_running)
@trace_options
@count_option("--jobs", "Replays at once.", 2)
@count_option("--minutes", "Try fewer splits rather than take longer than this.", 10)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    metavar="FILE",
    callback=_report,
    help="Also write an HTML page, with hit rate against memory.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def plan(**options: Unpack[PlanOptions]) -> None:
    """Replay TRACE on several splits of --memory, and print the SGLang flags for the best.

    It needs no weights and no GPU. Of a long trace only the start is played, unless --requests
    asks for more.

    Exits with 2 if the trace, the model or a setting is at fault.
    """
    from unified_cache.tools.plan import run_plan
    from unified_cache.tools.terminal import Interrupted, interruptible

    try:
        with interruptible():
            run_plan(options)
    except ValueError as error:
        print("error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except Interrupted as interruption:
        print("Interrupted.", file=sys.stderr)
        sys.exit(interruption.exit_code)
