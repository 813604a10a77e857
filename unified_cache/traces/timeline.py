"""Collects requests as they are read, and makes a `Trace` of them in order of arrival.

A format that gives ids for its blocks uses `HashedRequests`, which works out the block size. One
that gives tokens uses `TokenizedRequests`, which makes the ids. Both fill a `Timeline`.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import datetime
from itertools import count
from typing import NamedTuple

import xxhash

from unified_cache.traces import fields
from unified_cache.traces.fields import Row
from unified_cache.traces.trace import (
    MOONCAKE_BLOCK_SIZE,
    Notes,
    Place,
    Record,
    Recorded,
    Trace,
    TraceError,
)

Time = float | datetime | None
Position = tuple[int, float]
"""Where a late-added request stood in the files: (the next request's number, a tiebreak)."""

_DEFAULT_BLOCK_SIZE = 64
"""Tokens in a block when we hash the prompts ourselves."""
_PAST_ANY_DATE = 1e11
_TOLERANCE = 0.1
_FREE_TOKENS = 32  # chat templates differ by a few tokens, however short the prompt


class Arrival(NamedTuple):
    """One request, as a format's reader found it."""

    place: Place
    time: Time
    input_length: int
    output_length: int
    ids: Sequence[Hashable]
    """One for each block of the prompt."""
    scope: Hashable = None
    """Requests share blocks only with those of equal scope."""
    recorded: Recorded | None = None
    ids_with_output: Sequence[Hashable] = ()
    """Of a recorded request: the ids of the prompt with its output."""


class Timeline:
    """The requests so far. `add` returns a number, by which a request can be amended later."""

    def __init__(self) -> None:
        self.times: list[Time] = []
        self._trace = Trace()
        self._positions: dict[int, Position] = {}
        self._marks = count()
        self._dropped: set[int] = set()

    def __len__(self) -> int:
        return len(self.times) - len(self._dropped)

    def mark(self) -> Position:
        """Reserve the current position, for a request that must wait for its earlier turns."""
        return len(self.times), next(self._marks)

    def add(self, arrival: Arrival, position: Position | None = None) -> int:
        place, time, input_length, output_length, ids, scope, recorded, with_output = arrival
        if scope is not None and ids:
            ids = [(scope, ids[0]), *ids[1:]]  # later blocks descend from the first
        self._trace.add(place, input_length, output_length, ids)
        if recorded is not None:
            recorded = recorded._replace(last_block=self._trace.path(with_output))
            self._trace.records.append(self._trace.records.pop()._replace(recorded=recorded))
        if position is not None:
            self._positions[len(self.times)] = position
        self.times.append(time)
        return len(self.times) - 1

    def input_length(self, number: int) -> int:
        return self._trace.records[number].input_length

    def set_output_length(self, number: int, tokens: int) -> None:
        records = self._trace.records
        records[number] = records[number]._replace(output_length=max(1, tokens))

    def join(self, numbers: Sequence[int]) -> None:
        """Mark these requests as the turns of one conversation."""
        records = self._trace.records
        for number in numbers:
            records[number] = records[number]._replace(conversation=numbers[0])

    def drop(self, number: int) -> None:
        self._dropped.add(number)

    def trace(self, needs_times: bool, unit: float | None = None) -> Trace:
        """Sort the requests by time, keeping the files' order where times are equal or absent.

        A mix of dates, numbers and no times is an error if `needs_times`, and otherwise a warning.
        `unit` is the seconds that a number stands for, if the format says.
        """
        trace, times = self._trace, self.times
        numbers = [number for number in range(len(times)) if number not in self._dropped]
        if self._positions:
            numbers.sort(key=lambda number: self._positions.get(number, (number, math.inf)))
        first = numbers[0]
        odd = next((at for at in numbers if type(times[at]) is not type(times[first])), None)
        if odd is None:
            numbers.sort(key=lambda at: times[at] or 0)
            for at in numbers:
                trace.records[at] = _with_time(trace.records[at], times[at], unit)
        else:
            place, other = trace.records[odd].place, trace.records[first].place
            doubt = f"this request has {_describe(times[odd])}, but {other} has"
            doubt += f" {_describe(times[first])}"
            if needs_times:
                raise TraceError(place, f"{doubt}, so their order is unknown.")
            trace.warn(place, f"{doubt}. All are played in the order of the file.")
        trace.records = [trace.records[number] for number in numbers]
        return trace


def _with_time(record: Record, time: Time, unit: float | None) -> Record:
    if time is None:
        return record
    if isinstance(time, datetime):
        return record._replace(seconds=time.timestamp())
    seconds = time * (unit or 1)
    while unit is None and seconds >= _PAST_ANY_DATE:  # milli-, micro- or nanoseconds since 1970
        seconds /= 1000
    return record._replace(
        seconds=seconds - (record.recorded.queued / 1000 if record.recorded else 0)
    )


def _describe(time: Time) -> str:
    if time is None:
        return "no time"
    return "a date" if isinstance(time, datetime) else "a number for its time"


class BlockSize:
    """Infers how many tokens an id stands for, by narrowing the range that fits every request.

    A partial last block may or may not have an id. So 1,300 tokens with 3 ids allow blocks of 326
    to 649 tokens, and a further request of 2,100 tokens with 5 ids leaves 351 to 524.
    """

    def __init__(self, given: int | None) -> None:
        self._least, self._most = (given, given) if given else (1, fields.LONGEST_TEXT)
        # The sizes that fit if every partial block has an id, and those that fit if none has.
        self._with_partial = self._without_partial = range(1, fields.LONGEST_TEXT + 1)
        self._source = "--block-size is" if given else "the requests before it allow"

    def state(self, place: Place, row: Row) -> None:
        """Take the row's `block_size`, if it has one."""
        if row.get("block_size") is not None:
            size = fields.length(place, row, "block_size", least=1)
            if not self._narrow(size, size):
                raise TraceError(place, f"block_size is {size}, but {self._source} {self}.")

    def fit(self, place: Place, tokens: int, ids: int) -> None:
        """Keep the sizes at which so many tokens have so many ids, or raise if none is left."""
        if ids > tokens:
            raise TraceError(place, f"hash_ids has {ids} ids for only {tokens} tokens.")
        least = tokens // (ids + 1) + 1
        most = (tokens - 1) // (ids - 1) if ids > 1 else self._most
        if self._narrow(least, most):
            self._with_partial = _within(
                self._with_partial, -(-tokens // ids) if ids else most + 1, most
            )
            self._without_partial = _within(
                self._without_partial, least, tokens // ids if ids else most
            )
            return
        if self._least == self._most:
            cause = f"{tokens} tokens make {-(-tokens // self._least)} blocks of {self}, but"
            raise TraceError(place, f"{cause} hash_ids has {ids}.")
        raise TraceError(
            place, f"{ids} hash_ids for {tokens} tokens fit no block size from {self}."
        )

    def settle(self, place: Place, warn: Callable[[Place, str], None]) -> int:
        """The one size that is left. Of several, Mooncake's is taken, with a warning."""
        # A writer gives an id to every partial block or to none, which rules out more sizes.
        alike = [sizes for sizes in (self._with_partial, self._without_partial) if sizes]
        if alike:
            self._narrow(min(sizes[0] for sizes in alike), max(sizes[-1] for sizes in alike))
        if self._least == self._most:
            return self._least
        doubt = f"the lengths allow any block size from {self}."
        if not self._least <= MOONCAKE_BLOCK_SIZE <= self._most:
            raise TraceError(place, f"{doubt} Give --block-size.")
        remedy = "give --block-size if it is another."
        warn(place, f"{doubt} Taking Mooncake's {MOONCAKE_BLOCK_SIZE}; {remedy}")
        return MOONCAKE_BLOCK_SIZE

    def _narrow(self, least: int, most: int) -> bool:
        least, most = max(least, self._least), min(most, self._most)
        if least <= most:
            self._least, self._most = least, most
        return least <= most

    def __str__(self) -> str:
        return str(self._least) if self._least == self._most else f"{self._least} to {self._most}"


def _within(sizes: range, least: int, most: int) -> range:
    return range(max(sizes.start, least), min(sizes.stop, most + 1))


class HashedRequests:
    """Collects requests that come with block ids. `arrivals` finds those in a row."""

    def __init__(
        self,
        arrivals: Callable[[Place, Row, BlockSize], Iterator[Arrival]],
        block_size: int | None,
        place: Place,
        unit: float,
    ) -> None:
        """`unit` is the seconds that the format's times count in."""
        self._arrivals, self._place, self._unit = arrivals, place, unit
        self._size = BlockSize(block_size)
        self._timeline = Timeline()

    def __len__(self) -> int:
        return len(self._timeline)

    def add(self, place: Place, row: Row) -> None:
        for arrival in self._arrivals(place, row, self._size):
            self._timeline.add(arrival)

    def finish(self) -> Trace | None:
        if not self._timeline:
            return None
        trace = self._timeline.trace(needs_times=True, unit=self._unit)
        trace.block_size = self._size.settle(self._place, trace.warn)
        return trace


class TokenizedRequests:
    """Collects requests that come with tokens. A block's id is the hash of its tokens."""

    def __init__(self, block_size: int | None, notes: Notes) -> None:
        self.timeline = Timeline()
        self._block_size = block_size or _DEFAULT_BLOCK_SIZE
        self._notes = notes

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
        """Warn if the server counted otherwise, as with images or with a wrong tokenizer."""
        if stated and not counts_agree(tokens, stated):
            self._notes.add(
                place,
                f"a prompt that is over {_TOLERANCE:.0%} off the log's own count",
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


def counts_agree(tokens: int, stated: int) -> bool:
    """Whether our count of a prompt's tokens is close enough to the one that a log states."""
    return abs(tokens - stated) <= max(_FREE_TOKENS, _TOLERANCE * stated)
