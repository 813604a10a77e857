"""Reads a trace in any of its forms."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from enum import Enum
from pathlib import Path

from unified_cache.traces import files, mooncake, request_log, weka
from unified_cache.traces.block_size import BlockSize
from unified_cache.traces.entries import entries
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.trace import Arrival, Place, Trace, TraceError


class _Format(Enum):
    MOONCAKE = "a Mooncake request"
    WEKA = "a WEKA conversation"
    LOG = "an OpenAI-style request"


def read_trace(
    path: Path | str,
    block_size: int | None = None,
    limit: int | None = None,
    tokenizer: str | None = None,
) -> Trace:
    """The earliest `limit` requests, or all, of a file, a folder or "-" for standard input.

    Raises TraceError with the file, line and cause. See the result's `warnings` too.
    """
    with suppress(MemoryError):  # leaving the block frees what was read
        return _Reader(block_size, tokenizer).read(str(path), limit)
    whole = Place(files.name_of(str(path)))
    raise TraceError(whole, "there is not enough memory to read it. Give a part of it.")


class _Reader:
    def __init__(self, block_size: int | None, tokenizer: str | None) -> None:
        self._trace = Trace()
        self._size = BlockSize(block_size)
        self._log = request_log.RequestLog(tokenizer, block_size)
        self._format: _Format | None = None
        self._first_file = ""
        self._times: list[float | datetime | None] = []

    def read(self, path: str, limit: int | None) -> Trace:
        trace, whole = self._trace, Place(files.name_of(path))
        for file in files.files_at(path):
            for place, row in entries(file, trace.warn):
                try:
                    for arrival in self._arrivals(place, row):
                        self._add(arrival)
                except RecursionError:
                    raise TraceError(place, "the JSON is nested too deep.") from None
        if not trace:
            raise TraceError(whole, "there is no request in it.")
        if self._format is _Format.LOG:
            trace.block_size = self._log.block_size
            self._log.report(trace.warn)
        else:
            trace.block_size = self._size.settle(whole, trace.warn)
        trace.records = [trace.records[number] for number in self._order()[:limit]]
        return trace

    def _arrivals(self, place: Place, row: Row) -> Iterator[Arrival]:
        # Before the format is told: a later version may have none of the fields that tell it.
        mooncake.check_version(place, row, "recording_version")
        found = _format_of(row) or self._format
        if found is None:
            raise TraceError(
                place,
                "expected input_length and hash_ids (Mooncake), requests (WEKA), or messages or"
                f" prompt (OpenAI), but the fields are {quote(list(row))}.",
            )
        if self._format is None:
            self._format, self._first_file = found, place.file
        if found is not self._format:
            raise TraceError(place, f"this is {found.value}, after {self._format.value}.")
        if found is _Format.LOG:
            return self._log.arrivals(place, row)
        if found is _Format.WEKA:
            return weka.arrivals(place, row, self._size)
        if place.file != self._first_file:
            raise TraceError(
                place,
                f"its ids may or may not name the same blocks as those of {self._first_file}."
                " Give one Mooncake file, or join them if they do.",
            )
        return mooncake.arrivals(place, row, self._size)

    def _add(self, arrival: Arrival) -> None:
        place, time, input_length, output_length, ids, scope, recorded, with_output = arrival
        if scope is not None and ids:
            ids = [(scope, ids[0]), *ids[1:]]  # later blocks descend from the first
        self._trace.add(place, input_length, output_length, ids)
        if recorded is not None:
            recorded = recorded._replace(last_block=self._trace.path(with_output))
            self._trace.records.append(self._trace.records.pop()._replace(recorded=recorded))
        self._times.append(time)

    def _order(self) -> list[int]:
        """By time, and as in the file where times are equal or absent."""
        times, numbers = self._times, list(range(len(self._times)))
        odd = next((at for at in numbers if type(times[at]) is not type(times[0])), None)
        if odd is None:
            return numbers if times[0] is None else sorted(numbers, key=lambda at: times[at] or 0)
        place, first = self._trace.records[odd].place, self._trace.records[0].place
        doubt = f"this request has {_describe(times[odd])}, but {first} has {_describe(times[0])}"
        if self._format is not _Format.LOG:
            raise TraceError(place, f"{doubt}, so their order is unknown.")
        # A log's times often come from its responses, and a request that failed has none.
        self._trace.warn(place, f"{doubt}. All are played in the order of the file.")
        return numbers


def _format_of(row: Row) -> _Format | None:
    if "hash_ids" in row and "input_length" in row:
        return _Format.MOONCAKE
    if isinstance(row.get("requests"), list):
        return _Format.WEKA
    if request_log.layers(row):
        return _Format.LOG
    if "hash_ids" in row or "input_length" in row:
        return _Format.MOONCAKE
    return _Format.WEKA if "requests" in row else None


def _describe(time: float | datetime | None) -> str:
    if time is None:
        return "no time"
    return "a date" if isinstance(time, datetime) else "a number for its time"
