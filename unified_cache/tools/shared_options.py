"""The options that several commands take: a launch line, a GPU and its memory, and a trace."""

from collections.abc import Callable
from functools import partial
from typing import TypedDict

import click
from click.core import ParameterSource

from unified_cache.launch.line import DEFAULT_GPU, GPUS, Line, assumed_gpu
from unified_cache.traces.files import name_of_all
from unified_cache.traces.reader import OPEN_CONVERSATIONS, read_trace
from unified_cache.traces.workload import STITCHES, Workload

_WORDS = "launch_line"
"""The key in Click's `Context.meta` of the words after --."""

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def count_option(flag: str, text: str, default: int | None = None, least: int = 1) -> Decorator:
    kind = click.IntRange(min=least)
    shown = "" if default is None else f" Default: {default}."
    return click.option(flag, type=kind, default=default, metavar="N", help=text + shown)


def _parse_memory(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> int | None:
    from unified_cache.plan.units import parse_bytes

    try:
        return None if text is None else parse_bytes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def memory_option(required: bool) -> Decorator:
    text = "What the pools may take on each GPU, such as 60GiB. Weights and activations are extra."
    return click.option(
        "--memory", required=required, metavar="SIZE", callback=_parse_memory, help=text
    )


class WithLaunchLine(click.Command):
    """Sets aside the words after --, which Click would otherwise take for more TRACE files."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            ctx.meta[_WORDS], args = args[at + 1 :], args[:at]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- LAUNCH_LINE]"]


def _assume_gpu(context: click.Context, _option: click.Parameter, name: str) -> None:
    context.call_on_close(partial(assumed_gpu.reset, assumed_gpu.set(GPUS[name])))


gpu_option = click.option(
    "--gpu",
    type=click.Choice(list(GPUS), case_sensitive=False),
    default=DEFAULT_GPU,
    callback=_assume_gpu,
    expose_value=False,
    help=f"SGLang's checks and defaults depend on it. Default: {DEFAULT_GPU}.",
)


def launch_line() -> Line | None:
    """The line after -- of the running `WithLaunchLine` command. Raises LaunchError."""
    words = click.get_current_context().meta.get(_WORDS)
    return Line.parse(words) if words else None


def is_given(option: str) -> bool:
    """Whether the user set this option of the running command."""
    source = click.get_current_context().get_parameter_source(option)
    return source is not ParameterSource.DEFAULT


class TraceOptions(TypedDict):
    trace: str
    """What to call the trace in a report: its path, or "FIRST and N more"."""
    trace_paths: tuple[str, ...]
    stitch: str
    block_size: int | None
    tokenizer: str | None
    conversations: int
    requests: int | None
    warmup: int


def _split_trace(
    context: click.Context, _argument: click.Parameter, paths: tuple[str, ...]
) -> str | None:
    """TRACE gives two parameters: `trace_paths` to read, and `trace` to show."""
    context.params["trace_paths"] = paths
    return name_of_all(paths) if paths[1:] else next(iter(paths), None)


def trace_options(command: Command) -> Command:
    """Add TRACE and its options. `load_workload` applies them all, except for --warmup."""
    parameters = (
        click.argument("trace", nargs=-1, required=True, metavar="TRACE...", callback=_split_trace),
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
    """Read the trace and print its warnings. A ValueError names the file, line and cause."""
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
