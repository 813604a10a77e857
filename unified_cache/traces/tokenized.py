"""Collects requests whose tokens are known, by hashing them in blocks."""

from array import array
from collections.abc import Hashable, Sequence

import xxhash

from unified_cache.traces.source import Reading
from unified_cache.traces.timeline import Time, Timeline
from unified_cache.traces.trace import Arrival, Place, Trace, TraceError

BLOCK_SIZE = 64
TOLERANCE = 0.1
_FREE_TOKENS = 32
"""What chat templates differ by, whatever the prompt."""


def agrees(tokens: int, stated: int) -> bool:
    return abs(tokens - stated) <= max(_FREE_TOKENS, TOLERANCE * stated)


class Tokenized:
    def __init__(self, reading: Reading) -> None:
        self.timeline = Timeline()
        self._block_size = reading.block_size or BLOCK_SIZE
        self._notes = reading.notes

    def arrival(
        self, place: Place, time: Time, prompt: Sequence[int], output: int, scope: Hashable
    ) -> Arrival:
        if not prompt:
            raise TraceError(place, "the prompt is empty.")
        tokens, size = array("I", prompt), self._block_size
        ids = [
            xxhash.xxh3_64_intdigest(tokens[at : at + size].tobytes())
            for at in range(0, len(tokens), size)
        ]
        return Arrival(place, time, len(tokens), output, ids, scope)

    def check_length(self, place: Place, tokens: int, stated: int | None) -> None:
        """The server's own count shows up whatever was lost on the way to our tokens."""
        if stated and not agrees(tokens, stated):
            self._notes.add(
                place,
                f"a prompt that is over {TOLERANCE:.0%} off the log's own count",
                f"This one is played with {tokens:,} tokens, and the server counted {stated:,}."
                " Is the tokenizer the server's?",
            )

    def finish(self) -> Trace | None:
        if not self.timeline:
            return None
        # A log's times often come from its responses, and a request that failed has none.
        trace = self.timeline.trace(needs_times=False)
        trace.block_size = self._block_size
        return trace
