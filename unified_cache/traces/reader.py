"""Reads a trace in any of its forms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path

from unified_cache.traces import (
    aiperf,
    conversations,
    dynamo,
    exchange,
    lengths,
    litellm,
    mooncake,
    paths,
    sglang_log,
    weka,
)
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.hashed import HashedTrace
from unified_cache.traces.notes import Notes
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.rows import NoRecords, rows
from unified_cache.traces.source import OPEN_CONVERSATIONS, Reading, Source
from unified_cache.traces.trace import Place, Record, Trace, TraceError


class _Format(Enum):
    MOONCAKE = "a Mooncake request"
    WEKA = "a WEKA conversation"
    LOG = "an OpenAI-style request"
    SGLANG = "a record of SGLang's"
    DYNAMO = "an event of Dynamo's"
    AIPERF_INPUTS = "AIPerf's inputs"
    AIPERF_RAW = "a raw record of AIPerf's"


_SOURCES: dict[_Format, Callable[[Reading], Source]] = {
    _Format.MOONCAKE: partial(HashedTrace, mooncake.arrivals),
    _Format.WEKA: partial(HashedTrace, weka.arrivals),
    _Format.LOG: conversations.ChatLog,
    _Format.SGLANG: sglang_log.SglangLog,
    _Format.DYNAMO: dynamo.DynamoTrace,
    _Format.AIPERF_INPUTS: aiperf.Inputs,
    _Format.AIPERF_RAW: aiperf.RawExport,
}


def read_trace(
    path: Path | str | Sequence[Path | str],
    block_size: int | None = None,
    limit: int | None = None,
    tokenizer: str | None = None,
    open_conversations: int = OPEN_CONVERSATIONS,
) -> Trace:
    """The earliest `limit` requests, or all, of files, folders or "-" for standard input.

    Raises TraceError with the file, line and cause. See the result's `warnings` too.
    """
    if block_size is not None and block_size < 1:
        raise ValueError(f"the block size must be at least 1, not {block_size}.")
    if open_conversations < 1:
        raise ValueError(f"at least 1 conversation must be open, not {open_conversations}.")
    given = [str(path)] if isinstance(path, Path | str) else list(map(str, path))
    whole = Place(paths.name_of_all(given))
    with suppress(MemoryError):  # leaving the block frees what was read
        return _Reader(block_size, tokenizer, open_conversations).read(given, whole, limit)
    raise TraceError(whole, "there is not enough memory to read it. Give a part of it.")


class _Reader:
    def __init__(
        self, block_size: int | None, tokenizer: str | None, open_conversations: int
    ) -> None:
        self._notes = Notes()
        prompts = Prompts(tokenizer, self._notes)
        self._reading = Reading(block_size, prompts, self._notes, open_conversations)
        self._format: _Format | None = None
        self._source: Source | None = None
        self._first_file = ""

    def read(self, given: list[str], whole: Place, limit: int | None) -> Trace:
        files, so_far = paths.files_at(given, self._notes), Trace()
        for file in files:
            try:
                for place, row in rows(file, self._notes, so_far.warn):
                    self._add(place, row)
            except NoRecords:
                # A server's other logs, or an hour with no traffic.
                if len(files) == 1 or not paths.is_log(file):
                    raise
                self._notes.add(Place(file), "a log with no request in it", "It was skipped.")
        try:
            trace = None if self._source is None else self._source.finish(whole)
        except RecursionError:
            raise TraceError(whole, "the JSON is nested too deep.") from None
        self._notes.report(so_far.warn)
        if trace is None:
            raise TraceError(whole, " ".join(["there is no request in it.", *so_far.warnings]))
        trace.warnings[:0] = so_far.warnings
        if limit and trace.records[limit:] and _has_only_first_turns(trace.records[:limit]):
            remedy = "Play more requests, or give fewer --conversations."
            trace.warnings.append(f"The first {limit:,} requests are all first turns. {remedy}")
        trace.records = trace.records[:limit]
        return trace

    def _add(self, place: Place, row: Row) -> None:
        try:
            self._source_of(place, row).add(place, row)
        except RecursionError:
            raise TraceError(place, "the JSON is nested too deep.") from None

    def _source_of(self, place: Place, row: Row) -> Source:
        # Before the format is told: a later version may have none of the fields that tell it.
        mooncake.check_version(place, row)
        if (found := _format_of(place, row) or self._format) is None:
            hint = f" {lengths.NO_PREFIXES}" * lengths.names_a_length(row)
            raise TraceError(
                place,
                "expected a record of SGLang, Dynamo or AIPerf, input_length and hash_ids"
                " (Mooncake), requests (WEKA), conversations (ShareGPT), or messages, input or"
                f" prompt (OpenAI), but the fields are {quote(list(row))}.{hint}",
            )
        if self._format is None or self._source is None:
            self._format, self._first_file = found, place.file
            self._source = _SOURCES[found](self._reading)
        if found is not self._format:
            raise TraceError(place, f"this is {found.value}, after {self._format.value}.")
        if found is _Format.MOONCAKE and place.file != self._first_file:
            raise TraceError(
                place,
                f"its ids may or may not name the same blocks as those of {self._first_file}."
                " Give one Mooncake file, or join them if they do.",
            )
        return self._source


def _format_of(place: Place, row: Row) -> _Format | None:
    if "hash_ids" in row and "input_length" in row:
        return _Format.MOONCAKE
    if isinstance(row.get("requests"), list):
        return _Format.WEKA
    if dynamo.is_record(row):
        return _Format.DYNAMO
    if aiperf.is_raw_record(row):
        return _Format.AIPERF_RAW
    if exchange.has_request(row) or conversations.is_sharegpt(row) or litellm.is_record(row):
        return _Format.LOG
    if sglang_log.is_record(row):
        return _Format.SGLANG
    if aiperf.is_inputs(row):
        return _Format.AIPERF_INPUTS
    if aiperf.is_metrics_record(row):
        remedy = "Give its inputs.json, or the file that --export-level raw writes."
        raise TraceError(place, f"this record of AIPerf's has metrics but no prompt. {remedy}")
    if "hash_ids" in row or "input_length" in row:
        return _Format.MOONCAKE
    return _Format.WEKA if "requests" in row else None


def _has_only_first_turns(records: list[Record]) -> bool:
    """Of whole conversations. Nothing would then be reused from turn to turn."""
    opened = [record.conversation for record in records if record.conversation is not None]
    return 0 < len(opened) == len(set(opened))
