"""The argument and options of every command that takes a trace."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import BLOCK_SIZE
from unified_cache.traces.workload import STITCHES, Workload

Command = TypeVar("Command", bound=Callable[..., Any])


def count_option(flag: str, text: str, default: int | None = None, least: int = 1) -> Any:
    kind = click.IntRange(min=least)
    shown = "" if default is None else f" Default: {default}."
    return click.option(flag, type=kind, default=default, metavar="N", help=text + shown)


def trace_options(command: Command) -> Command:
    """The command takes these as `**options`, for `load_workload`. It applies `warmup` itself."""
    parameters = (
        click.argument("trace"),
        click.option(
            "--stitch",
            type=click.Choice(STITCHES),
            default="prompt",
            help="What a follow-up turn shares with the turn before: only whole blocks, the whole"
            " prompt, or the prompt and the output. Default: prompt.",
        ),
        count_option("--block-size", "Tokens for each of the trace's hash ids.", BLOCK_SIZE),
        count_option("--requests", "Play only the first N requests, the warm-up included."),
        count_option("--warmup", "Leave the first N requests out of the figures.", 0, least=0),
    )
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def load_workload(options: Mapping[str, Any]) -> Workload:
    """Raises a ValueError that names the file, the line and the cause."""
    trace = read_trace(options["trace"], options["block_size"], options["requests"])
    return Workload(trace, options["stitch"])
