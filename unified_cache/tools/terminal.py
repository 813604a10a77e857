"""Progress, tables and interruption for the commands, on a terminal or in a log."""

import signal
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table

from unified_cache.traces.trace import printable

T = TypeVar("T")

WIDTH = 96
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOG_LINES = 5


class Interrupted(BaseException):
    """Ctrl-C, SIGTERM or SIGHUP arrived."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` at the first signal to stop. Later ones cannot cut the clean-up short."""
    stopping = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise Interrupted(number)

    previous = {
        number: signal.signal(number, stop)
        for number in _STOP_SIGNALS
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)  # under nohup
    }
    try:
        yield
    finally:
        if not stopping:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """Show that a step of unknown length is under way."""
    console = Console(stderr=True)
    if not console.is_interactive:
        console.out(title, highlight=False)
        yield
        return
    with Progress(
        SpinnerColumn(), "{task.description}", TimeElapsedColumn(), console=console
    ) as bar:
        task = bar.add_task(title, total=1)
        yield
        bar.advance(task)


def track(title: str, items: Iterable[T], total: int) -> list[T]:
    """Collect the items under a progress bar, or with a few lines when there is no terminal."""
    console = Console(stderr=True)
    if console.is_interactive:
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=console
        ) as bar:
            return list(bar.track(items, total, description=title))
    done = []
    for item in items:
        done.append(item)
        if len(done) * _LOG_LINES % total < _LOG_LINES:
            console.out(f"{title}: {len(done)}/{total}", highlight=False)
    return done


@contextmanager
def sglang_kept_quiet() -> Iterator[None]:
    """Its imports warn about a missing GPU, and standard output is for the report alone."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        yield


def paragraph(text: str, indent: str = "") -> str:
    """Flags and paths stay whole."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_on_hyphens=False,
        break_long_words=False,
    )


def print_table(
    words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """`words` and `figures` are the headings of the columns to the left and to the right."""
    table = Table(*words, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    print()
    Console(markup=False, highlight=False, width=WIDTH).print(table)
