"""Has SGLang's own parser read a line, and its own checks judge it."""

import argparse
import io
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace

from sglang.srt.arg_groups import pipeline
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from unified_cache import plugin
from unified_cache.engine.objects import SglangObject
from unified_cache.launch.line import LaunchError, Line
from unified_cache.replay import stand_ins

# SGLang has asked for a process group, which only a real server has.
_NO_RANKS = "has not been written in this process"


def with_config_file(line: Line) -> Line:
    """The same line, with the flags from its --config spelled out."""
    if any(word.startswith("--config=") for word in line.flags):
        raise LaunchError("SGLang ignores --config=FILE. Write --config FILE, with a space.")
    if "--config" not in line.flags:
        return line
    plugin.register()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    with _parsing():
        flags = ConfigArgumentMerger(parser).merge_config_with_args(list(line.flags))
    return replace(line, flags=tuple(map(str, flags)))


def parse(flags: Sequence[str]) -> SglangObject:
    """Raises LaunchError."""
    plugin.register()
    with _parsing():
        return prepare_server_args(list(flags))


def resolve(server_args: SglangObject, reasons: list[str]) -> None:
    """Settle the defaults. A server stops at SGLang's first objection; this collects them all."""

    def go_on_after(step: Callable[..., object]) -> Callable[..., None]:
        def run(*args: object) -> None:
            with collecting(reasons):
                step(*args)

        return run

    steps = {
        f"{pipeline.__name__}.{name}": go_on_after(getattr(pipeline, name))
        for name in ("run_hook", "run_post_process_pass")
    }
    with collecting(reasons), stand_ins.replaced(steps):
        server_args.resolve_once()
        server_args.check_server_args()


@contextmanager
def collecting(reasons: list[str]) -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        if is_refusal(error):
            reasons += {reason_of(error)} - set(reasons)
        elif not reasons:  # otherwise it follows from a step that was cut short
            raise


def is_refusal(error: Exception) -> bool:
    """Any other error is one that SGLang did not foresee."""
    says_no = isinstance(error, ValueError | AssertionError | RuntimeError)
    return says_no and _NO_RANKS not in str(error)


def reason_of(error: Exception) -> str:
    said = " ".join(str(getattr(error, "reason", error)).split())
    return said or f"A check in SGLang fails: {traceback.extract_tb(error.__traceback__)[-1].line}"


@contextmanager
def _parsing() -> Iterator[None]:
    root, complaint = logging.getLogger(), io.StringIO()
    level, handlers = root.level, root.handlers[:]
    root.handlers = [logging.NullHandler()]  # SGLang closes them as it sets up logging
    try:
        with redirect_stderr(complaint), redirect_stdout(io.StringIO()):
            yield
    except SystemExit:
        cause = complaint.getvalue().rpartition(": error: ")[2].strip() or "they start no server."
        raise LaunchError(f"SGLang does not take these flags: {cause}") from None
    except Exception as error:  # such as from a file of flags
        raise LaunchError(f"SGLang does not take these flags: {error}") from None
    finally:
        root.handlers = handlers
        root.setLevel(level)
