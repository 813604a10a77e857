"""The argument and options of every command that takes a trace."""

from collections.abc import Callable
from typing import TypedDict

import click

from unified_cache.traces.paths import name_of_all
from unified_cache.traces.reader import read_trace
from unified_cache.traces.source import OPEN_CONVERSATIONS
from unified_cache.traces.workload import STITCHES, Workload

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class TraceOptions(TypedDict):
    trace: str
    """The path, or a name for several."""
    trace_paths: tuple[str, ...]
    stitch: str
    block_size: int | None
    tokenizer: str | None
    conversations: int
    requests: int | None
    warmup: int


def count_option(flag: str, text: str, default: int | None = None, least: int = 1) -> Decorator:
    kind = click.IntRange(min=least)
    shown = "" if default is None else f" Default: {default}."
    return click.option(flag, type=kind, default=default, metavar="N", help=text + shown)


def _memory(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    from unified_cache.plan.sizes import parse_bytes

    try:
        return None if text is None else parse_bytes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def memory_option(required: bool) -> Decorator:
    text = "What the pools may take on each GPU, such as 60GiB. Weights and activations are extra."
    return click.option("--memory", required=required, metavar="SIZE", callback=_memory, help=text)


def _name(context: click.Context, _argument: click.Parameter, paths: tuple[str, ...]) -> str | None:
    context.params["trace_paths"] = paths
    return name_of_all(paths) if paths[1:] else next(iter(paths), None)


def trace_options(command: Command) -> Command:
    """The command takes these as `**options`, for `load_workload`. It applies `warmup` itself."""
    parameters = (
        click.argument("trace", nargs=-1, required=True, metavar="TRACE...", callback=_name),
        click.option(
            "--stitch",
            type=click.Choice(STITCHES),
            default="prompt",
            help="What a follow-up turn shares with the turn before: only whole blocks, the whole"
            " prompt, or the prompt and the output. Default: prompt.",
        ),
        count_option("--block-size", "Tokens per hash id. Default: what the trace shows."),
        click.option(
            "--tokenizer",
            metavar="NAME_OR_FOLDER",
            help="The Hugging Face tokenizer for a log whose prompts are text.",
        ),
        count_option(
            "--conversations",
            "How many whole conversations, as in a data set, take turns at once.",
            OPEN_CONVERSATIONS,
        ),
        count_option("--requests", "Play only the first N requests, the warm-up included."),
        count_option("--warmup", "Leave the first N requests out of the figures.", 0, least=0),
    )
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def load_workload(options: TraceOptions, default_limit: int | None = None) -> Workload:
    """Raises a ValueError that names the file, the line and the cause."""
    limit = options["requests"] or default_limit
    trace = read_trace(
        options["trace_paths"],
        options["block_size"],
        limit,
        options["tokenizer"],
        options["conversations"],
    )
    for warning in trace.warnings:
        click.echo(f"warning: {warning}", err=True)
    return Workload(trace, options["stitch"])
