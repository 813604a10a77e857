"""Lets processes run one at a time, in short turns, so that a machine's drift slows all alike."""

from collections.abc import Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import ClassVar, Self, TypeVar

_Item = TypeVar("_Item")


class Turns:
    """Each process calls `join`, and then paces equally many items inside `with Turns.joined`."""

    joined: ClassVar["Turns"]

    def __init__(self, processes: int, context: BaseContext) -> None:
        self._running = context.Lock()
        self._all_have_run = context.Barrier(processes)

    def join(self) -> None:
        Turns.joined = self

    def __enter__(self) -> Self:
        self._running.acquire()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None:
            self._all_have_run.abort()  # or the others would wait for ever
        self._running.release()

    def pace(self, items: Iterable[_Item], items_per_turn: int) -> Iterator[_Item]:
        for number, item in enumerate(items):
            if number % items_per_turn == 0:
                self._running.release()
                try:
                    self._all_have_run.wait()
                finally:
                    self._running.acquire()
            yield item
