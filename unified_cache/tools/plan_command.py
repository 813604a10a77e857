"""The options of `unified-cache plan`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from unified_cache.tools.launch_options import (
    WithLaunchLine,
    gpu_option,
    launch_line,
    reporting_errors,
)
from unified_cache.tools.trace_options import count_option, memory_option, trace_options

if TYPE_CHECKING:
    from unified_cache.tools.plan import PlanOptions


def _report(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Found out now, and not after minutes of replays."""
    if path is None:
        return None
    if path.is_dir() or not path.parent.is_dir():
        raise click.BadParameter("name a file in a folder that exists.")
    if not path.exists() and not os.access(path.parent, os.W_OK):
        raise click.BadParameter("its folder is not writable.")
    return path


@click.command(cls=WithLaunchLine, short_help="Find the launch line that hits most on a trace.")
@memory_option(required=True)
@gpu_option
@count_option(
    "--concurrency",
    "Your peak of requests in flight. Only with it may a plan run fewer at once than the line does."
    " Default: the peak of a recording, or else 8.",
)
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
def plan(**options: Unpack["PlanOptions"]) -> None:
    """Replay TRACE on the launch line after --, and on other ways to divide --memory. Say what to
    change, and what that saves.

    It needs no weights and no GPU. Of a long trace only the start is played, unless --requests
    asks for more.

    Exits with 2 if the trace, the model or a setting is at fault.
    """
    from unified_cache.tools.plan import run_plan

    with reporting_errors():
        if (line := launch_line()) is None:
            raise ValueError("give a launch line after --, with at least --model-path.")
        run_plan(line, options)
