"""What the reader of every format is given, and what it offers."""

from dataclasses import dataclass
from typing import Protocol

from unified_cache.traces.fields import Row
from unified_cache.traces.notes import Notes
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.trace import Place, Trace

OPEN_CONVERSATIONS = 256


@dataclass(frozen=True)
class Reading:
    block_size: int | None
    """As the user gave it."""
    prompts: Prompts
    notes: Notes
    conversations: int
    """How many whole conversations take turns at once."""


class Source(Protocol):
    def add(self, place: Place, row: Row) -> None: ...

    def finish(self, whole: Place) -> Trace | None:
        """None if no request is left to play."""
