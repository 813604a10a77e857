"""Collects requests as they are read, and puts them in order of arrival."""

import math
from collections.abc import Sequence
from datetime import datetime
from itertools import count

from unified_cache.traces.trace import Arrival, Trace, TraceError

Time = float | datetime | None
Position = tuple[int, float]
"""A place in the files' order: before which request, and where among others that are there."""


class Timeline:
    """Requests are numbered as they are added."""

    def __init__(self) -> None:
        self.times: list[Time] = []
        self._trace = Trace()
        self._positions: dict[int, Position] = {}
        self._marks = count()
        self._dropped: set[int] = set()

    def __len__(self) -> int:
        return len(self.times) - len(self._dropped)

    def mark(self) -> Position:
        """For a request that may have to be added later."""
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
        """Those requests are the turns of one conversation."""
        records = self._trace.records
        for number in numbers:
            records[number] = records[number]._replace(conversation=numbers[0])

    def drop(self, number: int) -> None:
        self._dropped.add(number)

    def trace(self, needs_times: bool) -> Trace:
        """By time, and as in the files where times are equal or absent.

        Times of different kinds are an error if it `needs_times`, and otherwise a warning.
        """
        trace, times = self._trace, self.times
        numbers = [number for number in range(len(times)) if number not in self._dropped]
        if self._positions:
            numbers.sort(key=lambda number: self._positions.get(number, (number, math.inf)))
        first = numbers[0]
        odd = next((at for at in numbers if type(times[at]) is not type(times[first])), None)
        if odd is None:
            numbers.sort(key=lambda at: times[at] or 0)
        else:
            place, other = trace.records[odd].place, trace.records[first].place
            doubt = f"this request has {_describe(times[odd])}, but {other} has"
            doubt += f" {_describe(times[first])}"
            if needs_times:
                raise TraceError(place, f"{doubt}, so their order is unknown.")
            trace.warn(place, f"{doubt}. All are played in the order of the file.")
        trace.records = [trace.records[number] for number in numbers]
        return trace


def _describe(time: Time) -> str:
    if time is None:
        return "no time"
    return "a date" if isinstance(time, datetime) else "a number for its time"
