"""Progress and interruption for the commands, on a terminal or in a log."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

T = TypeVar("T")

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
