"""Rebuilds conversations from requests that hold only their new turn, read in any order."""

import json
import sys
from collections.abc import Callable, Hashable
from typing import NamedTuple

from unified_cache.traces.timeline import Position

Items = list[object]


class Turn(NamedTuple):
    names: tuple[Hashable, ...]
    """What a later turn may give as its parent."""
    parent: Hashable
    position: Position
    play: Callable[[Items | None, Position], Items]
    """Takes the earlier items, or None if they are not in the log, and returns those it adds."""


class _Played(NamedTuple):
    parent: "_Played | None"
    items: tuple[str, ...]
    position: Position


class Chains:
    def __init__(self) -> None:
        self._played: dict[Hashable, _Played] = {}
        self._waiting: dict[Hashable, list[Turn]] = {}

    def add(self, turn: Turn) -> None:
        if turn.parent is None or turn.parent in self._played:
            self._play([turn])
        else:
            self._waiting.setdefault(turn.parent, []).append(turn)

    def finish(self) -> None:
        """Play those whose earlier turns never came."""
        names = {name for turns in self._waiting.values() for turn in turns for name in turn.names}
        for parent in sorted(self._waiting, key=lambda parent: parent in names):
            self._play(self._waiting.pop(parent, []))

    def _play(self, ready: list[Turn]) -> None:
        for turn in ready:  # it grows
            parent = self._played.get(turn.parent)
            position = max(turn.position, parent.position) if parent else turn.position
            is_known = parent is not None or turn.parent is None
            added = turn.play(_history(parent) if is_known else None, position)
            for name in turn.names:
                # Clients that send the whole history repeat most items. Each is kept once.
                items = tuple(sys.intern(json.dumps(item)) for item in added)
                self._played[name] = _Played(parent, items, position)
                ready += self._waiting.pop(name, [])


def _history(turn: _Played | None) -> Items:
    items: list[str] = []
    while turn:
        items += reversed(turn.items)
        turn = turn.parent
    return [json.loads(item) for item in reversed(items)]
