"""The formats of a trace, a module for each.

To add one, write a `FormatReader`, and enter it in `_Format`, `_READERS` and `_format_of` in
`traces/reader.py`. `weka` is an example with block ids, and `aiperf` one with API requests.
"""

from dataclasses import dataclass
from typing import Protocol

from unified_cache.traces.fields import Row
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.trace import Notes, Place, Trace


@dataclass(frozen=True)
class Reading:
    """What a format's reader is given: the user's options, and where to send warnings."""

    place: Place
    """Names the whole input, for a message that is about no single line."""
    block_size: int | None
    """--block-size, if it was given."""
    prompts: Prompts
    notes: Notes
    conversations: int
    """How many whole conversations take turns at once."""


class FormatReader(Protocol):
    def add(self, place: Place, row: Row) -> None:
        """Take the next row, or raise TraceError."""

    def finish(self) -> Trace | None:
        """Called after the last row. None if there is no request to play."""
