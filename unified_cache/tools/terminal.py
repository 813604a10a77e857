"""How the commands meet the terminal: signals, errors, progress, paragraphs and tables."""

import signal
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from itertools import count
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
"""About how many lines of progress a step prints when there is no terminal."""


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
def reporting_errors() -> Iterator[None]:
    """Print a ValueError and exit with 2. On a signal, exit with 128 + its number."""
    try:
        with interruptible():
            yield
    except ValueError as error:
        print("error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except Interrupted as interruption:
        print("Interrupted.", file=sys.stderr)
        sys.exit(interruption.exit_code)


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
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. It draws a bar, or prints a few lines in a log.

    Unlike `track`, it starts no thread to draw, whose time a replay would count as the cache's.
    """
    console, done = Console(stderr=True), count(1)
    step = max(1, total // (100 if console.is_interactive else _LOG_LINES))
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task(title, total=total)

    def advance() -> None:
        if (completed := next(done)) % step and completed < total:
            return
        if console.is_interactive:
            bar.update(task, completed=completed, refresh=True)
        else:
            console.out(f"{title}: {completed}/{total}", highlight=False)

    with bar if console.is_interactive else nullcontext():
        yield advance


@contextmanager
def sglang_kept_quiet() -> Iterator[None]:
    """Hide SGLang's warnings about a missing GPU, and keep its prints out of standard output."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        yield


def paragraph(text: str, indent: str = "") -> str:
    """Wrap text after `indent`, without breaking a flag or a path."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_on_hyphens=False,
        break_long_words=False,
    )


def table(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """`words` head the left-aligned columns, and `figures` the right-aligned ones after them."""
    result = Table(*words, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in figures:
        result.add_column(heading, justify="right")
    for row in rows:
        result.add_row(*row)
    return result


def print_table(
    words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Print a blank line and a `table`, no wider than a `paragraph`."""
    print()
    Console(markup=False, highlight=False, width=WIDTH).print(table(words, figures, rows))
