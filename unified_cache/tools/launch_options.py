"""What the commands that take a launch line have in common."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import click
from click.core import ParameterSource

from unified_cache.launch.gpus import DEFAULT_GPU, GPUS, assumed_gpu
from unified_cache.launch.line import Line
from unified_cache.traces.trace import printable

_WORDS = "launch_line"


class WithLaunchLine(click.Command):
    """Click would take what follows -- for the command's own arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            ctx.meta[_WORDS], args = args[at + 1 :], args[:at]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- LAUNCH_LINE]"]


def _assume(context: click.Context, _option: click.Parameter, name: str) -> None:
    context.call_on_close(partial(assumed_gpu.reset, assumed_gpu.set(GPUS[name])))


gpu_option = click.option(
    "--gpu",
    type=click.Choice(list(GPUS), case_sensitive=False),
    default=DEFAULT_GPU,
    callback=_assume,
    expose_value=False,
    help=f"SGLang's checks and defaults depend on it. Default: {DEFAULT_GPU}.",
)


def launch_line() -> Line | None:
    """Raises LaunchError."""
    words = click.get_current_context().meta.get(_WORDS)
    return Line.parse(words) if words else None


def is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not ParameterSource.DEFAULT


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Exit with 2 on bad input, and as a shell expects on a signal."""
    from unified_cache.tools.terminal import Interrupted, interruptible

    try:
        with interruptible():
            yield
    except ValueError as error:
        print("error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except Interrupted as interruption:
        print("Interrupted.", file=sys.stderr)
        sys.exit(interruption.exit_code)
