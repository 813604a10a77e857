"""What reading left out or assumed, counted so that each kind takes one line."""

from collections.abc import Callable
from dataclasses import dataclass

from unified_cache.traces.trace import Place

MOST_KINDS = 40
"""A kind may quote the log, which could then make up any number of them."""


@dataclass
class _Note:
    first: Place
    last: Place
    effect: str
    count: int


class Notes:
    def __init__(self) -> None:
        self._notes: dict[str, _Note] = {}

    def add(self, place: Place, kind: str, effect: str, count: int = 1) -> None:
        """A place counts once for each kind. The first `effect` is the one that is shown."""
        if kind not in self._notes and len(self._notes) >= MOST_KINDS:
            kind, effect = "further kinds of content", "They were not read either."
        if (note := self._notes.get(kind)) is None:
            self._notes[kind] = _Note(place, place, effect, count)
        elif place != note.last:
            note.last, note.count = place, note.count + count

    def report(self, warn: Callable[[Place, str], None]) -> None:
        for kind, note in self._notes.items():
            warn(note.first, f"{kind} ({note.count:,} such in all). {note.effect}")
