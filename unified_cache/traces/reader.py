"""`read_trace`: reads each file's rows, recognizes their format, and hands them to its reader."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import chain, combinations
from pathlib import Path

from unified_cache.traces import files, server_output
from unified_cache.traces.exchange import has_request
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.formats import (
    FormatReader,
    Reading,
    aiperf,
    chat_log,
    dynamo,
    litellm,
    mooncake,
    sglang_log,
    weka,
)
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.trace import Notes, Place, Record, Trace, TraceError

OPEN_CONVERSATIONS = 256
"""The default of --conversations."""

_HEAD = 200
"""How many characters of a file are read, at least, to tell JSON from a server's output."""
# How JSON starts. A "[" is not enough, since a log line starts with its time in brackets.
_JSON = re.compile(r"[\s,\ufeff]*(?:\{|\[[\s,\ufeff]*(?:[\[\]{]|\Z)|\Z)")

# For telling a user why a CSV, or any trace with only lengths, cannot be played.
_CSV_REMEDY = "Export it as JSON lines, with an object for each row."
_LENGTH_FIELD = re.compile(r"tokens|len(gth)?s?\b|\b[io]sl\b", re.IGNORECASE)
_PROMPT_FIELDS = ("hash_ids", "messages", "prompt", "conversations", "proxy_server_request")
_CSV_LINES, _CSV_WIDTH = 10, 4096
"""How much of a CSV is searched for its header. A title may stand above it, and units below."""


class _Format(Enum):
    MOONCAKE = "a Mooncake request"
    WEKA = "a WEKA conversation"
    CHAT_LOG = "an OpenAI-style request"
    SGLANG = "a record of SGLang's"
    DYNAMO = "an event of Dynamo's"
    AIPERF_INPUTS = "AIPerf's inputs"
    AIPERF_RAW = "a raw record of AIPerf's"


_READERS: dict[_Format, Callable[[Reading], FormatReader]] = {
    _Format.MOONCAKE: mooncake.reader,
    _Format.WEKA: weka.reader,
    _Format.CHAT_LOG: chat_log.ChatLog,
    _Format.SGLANG: sglang_log.SglangLog,
    _Format.DYNAMO: dynamo.DynamoLog,
    _Format.AIPERF_INPUTS: aiperf.Inputs,
    _Format.AIPERF_RAW: aiperf.RawExport,
}


class _NoRows(TraceError):
    """The file is text, but neither JSON nor a log of requests."""


def read_trace(
    path: Path | str | Sequence[Path | str],
    block_size: int | None = None,
    limit: int | None = None,
    tokenizer: str | None = None,
    open_conversations: int = OPEN_CONVERSATIONS,
) -> Trace:
    """Read files, folders or "-" for standard input. With `limit`, keep the earliest requests.

    Raises TraceError with the file, line and cause. See the result's `warnings` too.
    """
    if block_size is not None and block_size < 1:
        raise ValueError(f"the block size must be at least 1, not {block_size}.")
    if open_conversations < 1:
        raise ValueError(f"at least 1 conversation must be open, not {open_conversations}.")
    given = [str(path)] if isinstance(path, Path | str) else list(map(str, path))
    place = Place(files.name_of_all(given))
    with suppress(MemoryError):  # leaving the block frees what was read
        return _TraceReader(place, block_size, tokenizer, open_conversations).read(given, limit)
    raise TraceError(place, "there is not enough memory to read it. Give a part of it.")


class _TraceReader:
    """Reads one trace. Its first row chooses the format, which all the other rows must have."""

    def __init__(
        self, place: Place, block_size: int | None, tokenizer: str | None, open_conversations: int
    ) -> None:
        self._notes = Notes()
        prompts = Prompts(tokenizer, self._notes)
        self._reading = Reading(place, block_size, prompts, self._notes, open_conversations)
        self._format: _Format | None = None
        self._reader: FormatReader | None = None
        self._first_file = ""

    def read(self, given: list[str], limit: int | None) -> Trace:
        everything, paths = self._reading.place, files.files_at(given, self._notes)
        so_far = Trace()  # holds the warnings until there is a trace
        for file in paths:
            try:
                for place, row in _rows(file, self._notes, so_far.warn):
                    self._add(place, row)
            except _NoRows:
                # Among several logs, one may be of something else, or of an hour with no traffic.
                if len(paths) == 1 or not files.is_log(file):
                    raise
                self._notes.add(Place(file), "a log with no request in it", "It was skipped.")
        try:
            trace = None if self._reader is None else self._reader.finish()
        except RecursionError:
            raise TraceError(everything, "the JSON is nested too deep.") from None
        self._notes.report(so_far.warn)
        if trace is None:
            raise TraceError(everything, " ".join(["there is no request in it.", *so_far.warnings]))
        trace.warnings[:0] = so_far.warnings
        if limit and trace.records[limit:] and _has_only_first_turns(trace.records[:limit]):
            remedy = "Play more requests, or give fewer --conversations."
            trace.warnings.append(f"The first {limit:,} requests are all first turns. {remedy}")
        trace.records = trace.records[:limit]
        return trace

    def _add(self, place: Place, row: Row) -> None:
        try:
            self._reader_of(place, row).add(place, row)
        except RecursionError:
            raise TraceError(place, "the JSON is nested too deep.") from None

    def _reader_of(self, place: Place, row: Row) -> FormatReader:
        # Check the version first: a newer recording may lack the fields that `_format_of` knows.
        mooncake.check_version(place, row)
        if (found := _format_of(place, row) or self._format) is None:
            hint = f" {mooncake.NO_PREFIXES}" * _names_a_length(row)
            raise TraceError(
                place,
                "expected a record of SGLang, Dynamo or AIPerf, input_length and hash_ids"
                " (Mooncake), requests (WEKA), conversations (ShareGPT), or messages, input or"
                f" prompt (OpenAI), but the fields are {quote(list(row))}.{hint}",
            )
        if self._format is None or self._reader is None:
            self._format, self._first_file = found, place.file
            self._reader = _READERS[found](self._reading)
        if found is not self._format:
            raise TraceError(place, f"this is {found.value}, after {self._format.value}.")
        if found is _Format.MOONCAKE and place.file != self._first_file:
            raise TraceError(
                place,
                f"its ids may or may not name the same blocks as those of {self._first_file}."
                " Give one Mooncake file, or join them if they do.",
            )
        return self._reader


def _format_of(place: Place, row: Row) -> _Format | None:
    """The format that a row's fields show, or None. The surest signs are tried first."""
    if "hash_ids" in row and "input_length" in row:
        return _Format.MOONCAKE
    if isinstance(row.get("requests"), list):
        return _Format.WEKA
    if dynamo.is_record(row):
        return _Format.DYNAMO
    if aiperf.is_raw_record(row):
        return _Format.AIPERF_RAW
    if has_request(row) or chat_log.is_sharegpt(row) or litellm.is_record(row):
        return _Format.CHAT_LOG
    if sglang_log.is_record(row):
        return _Format.SGLANG
    if aiperf.is_inputs(row):
        return _Format.AIPERF_INPUTS
    if aiperf.is_metrics_record(row):
        remedy = "Give its inputs.json, or the file that --export-level raw writes."
        raise TraceError(place, f"this record of AIPerf's has metrics but no prompt. {remedy}")
    # For a row with a field missing or wrong, the format's reader gives the best message.
    if "hash_ids" in row or "input_length" in row:
        return _Format.MOONCAKE
    return _Format.WEKA if "requests" in row else None


def _has_only_first_turns(records: list[Record]) -> bool:
    """Whether there are whole conversations, and none of them gets to its second turn."""
    opened = [record.conversation for record in records if record.conversation is not None]
    return 0 < len(opened) == len(set(opened))


def _rows(
    path: str, notes: Notes, warn: Callable[[Place, str], None]
) -> Iterator[tuple[Place, Row]]:
    """The rows of one file, whether it is JSON or a server's output."""
    name, rest, head = files.name_of(path), files.text_chunks(path), ""
    while len(head.lstrip()) < _HEAD and (more := files.read_more(Place(name, 1), head, rest)):
        head += more
    chunks = chain([head], rest)
    is_binary = head.count(files.UNDECODABLE) > len(head) // 16
    # A binary file goes to the JSON parser too, which reports that it is not text.
    if is_binary or (_JSON.match(head) and not server_output.is_start(head)):
        yield from files.json_rows(name, chunks, warn)
    elif not (yield from server_output.rows(name, chunks, notes)):
        if fault := _fault_of_table(head):
            raise _NoRows(Place(name), fault)
        try:
            next(files.json_rows(name, iter([head]), warn))
        except TraceError as error:
            hint = "Nor has it any line of SGLang's --log-requests."
            raise _NoRows(error.place, f"{error.cause} {hint}") from None


def _names_a_length(names: Iterable[str]) -> bool:
    return any(map(_LENGTH_FIELD.search, names))


def _fault_of_table(head: str) -> str | None:
    """Why the file cannot be read, if its start looks like a CSV of requests."""
    lines = [line[:_CSV_WIDTH] for line in head.splitlines() if line.strip(" \t,;")][:_CSV_LINES]
    for delimiter in ",;\t|":
        table = [next(csv.reader([line], delimiter=delimiter)) for line in lines]
        for header, row in combinations(table, 2):
            names = [name.strip().lower() for name in header]
            if names[1:] and any(name in _PROMPT_FIELDS for name in names):
                return f"this is a table, and CSV is not read. {_CSV_REMEDY}"
            numeric = (name for name, cell in zip(names, row, strict=False) if _is_number(cell))
            if names[1:] and len(row) >= len(names) and _names_a_length(numeric):
                return f"this is a table of lengths. {mooncake.NO_PREFIXES}"
    return None


def _is_number(cell: str) -> bool:
    return cell.strip()[:1].isdecimal()
