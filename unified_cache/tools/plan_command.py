"""The options of `unified-cache plan`."""

import os
from pathlib import Path
from typing import Unpack

import click

from unified_cache.replay.settings import STRATEGIES, Settings
from unified_cache.tools.launch_options import (
    WithLaunchLine,
    gpu_option,
    is_given,
    launch_line,
    reporting_errors,
)
from unified_cache.tools.plan_options import SET_BY_A_LAUNCH_LINE, PlanOptions
from unified_cache.tools.trace_options import Decorator, count_option, memory_option, trace_options

_STATE_DTYPES = ("float32", "bfloat16", "float16")


def _model(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not name.strip():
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


@click.command(cls=WithLaunchLine, short_help="Find the launch line that hits most on a trace.")
@memory_option(required=True)
@gpu_option
@count_option("--concurrency", "Requests in flight. Default: the peak of a recording, or else 8.")
@click.option(
    "--model",
    metavar="NAME_OR_FOLDER",
    callback=_model,
    help="In place of a launch line, with the next eight options: a Hugging Face name or a folder.",
)
@count_option("--tp", "SGLang's --tp-size.", 1)
@_sglang_choice("--dtype", ("auto", *_STATE_DTYPES))
@_sglang_choice("--kv-cache-dtype", ("auto", "bf16", "fp8_e4m3", "fp8_e5m2"))
@_sglang_choice("--mamba-ssm-dtype", _STATE_DTYPES, None)
@_sglang_choice("--mamba-radix-cache-strategy", STRATEGIES, Settings.strategy)
@click.option("--trust-remote-code", is_flag=True, help="Run the model's code to read its config.")
@count_option("--page", "SGLang's --page-size.", Settings.page)
@count_option("--chunk", "SGLang's --chunked-prefill-size.", Settings.chunk)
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
    """Replay TRACE on the launch line after --, and on other ways to divide --memory. Say what to
    change, and what that saves.

    It needs no weights and no GPU. Of a long trace only the start is played, unless --requests
    asks for more.

    Exits with 2 if the trace, the model or a setting is at fault.
    """
    from unified_cache.tools.plan import run_plan

    with reporting_errors():
        line = launch_line()
        if (line is None) == (options["model"] is None):
            raise ValueError("give either a launch line after --, or --model.")
        for name in SET_BY_A_LAUNCH_LINE if line else ():
            if is_given(name):
                raise ValueError(f"--{name.replace('_', '-')} belongs in the launch line.")
        run_plan(line, options)
