"""From the paths that a user gives to rows of JSON, in three steps.

`files_at` expands folders and patterns, `text_chunks` unpacks and decodes a file, and `json_rows`
parses the text. One row is held at a time, and its size is limited, so a file may be of any length.
"""

import codecs
import glob
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from unified_cache.traces.fields import Row, quote
from unified_cache.traces.trace import Notes, Place, TraceError

_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_LOG_SUFFIXES = ("log", "out", "txt")
# A rotated file ends in a number or a date.
_SUFFIX = re.compile(r"\.([a-z]+)(?:[.-]\d[\d_-]*)?(?:\.gz)?$")

STANDARD_INPUT = "-"
UNDECODABLE = "\0"
"""Stands for bytes that are not text. JSON allows it nowhere, so parsing stops at their place."""
CHUNK = 1 << 16
GREATEST_EXPANSION = 200
FREE_EXPANSION = 4 << 20
"""Gzip data may unpack to this many bytes, or to GREATEST_EXPANSION times its size if more."""

_GZIP_MAGIC = b"\x1f\x8b"
_MARK_UNDECODABLE = "unified_cache.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))

LONGEST_ROW = 256 << 20
"""The most characters in a line, or in an object that spans lines."""
MOST_PARTS = 1 << 21
"""The most lists, objects and strings in a row. Each takes 50 to 250 bytes once it is parsed."""

_GAP = re.compile(r"[\s,\ufeff]*")  # joined files have byte-order marks in the middle
# What is left when a chunk ends inside a number, an escape or a word such as `true`.
_PART_OF_A_TOKEN = re.compile(r"[-+.\w\\\x00]{0,12}")


class _DamagedFile(Exception):
    """Bad gzip data. `read_more`, which knows the line, turns it into a TraceError."""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def name_of_all(paths: Sequence[str]) -> str:
    return name_of(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")


def is_log(path: str) -> bool:
    return _suffix(path) in _LOG_SUFFIXES


def files_at(paths: Sequence[str], notes: Notes) -> list[str]:
    """Each file once, in the order given. A folder's or a pattern's are in order of name."""
    found: dict[str, str] = {}
    for given in paths:
        # The shell does not expand a pattern that is quoted.
        for path in ([] if os.path.lexists(given) else sorted(glob.glob(given))) or [given]:
            is_folder = path != STANDARD_INPUT and os.path.isdir(path)
            for file in _in_folder(path, notes) if is_folder else [path]:
                found.setdefault(os.path.realpath(file), file)
    # Report a missing file now: reading the ones before it may take minutes.
    missing = [each for each in found.values() if each != STANDARD_INPUT and _is_missing(each)]
    if missing:
        others = f" Nor can {name_of_all(missing[1:])}." if missing[1:] else ""
        raise TraceError(Place(missing[0]), f"cannot be read: No such file or directory.{others}")
    return list(found.values())


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # reading it will name any other cause
    return False


def _in_folder(folder: str, notes: Notes) -> list[str]:
    """The folder's JSON files, or its logs if it has none. Subfolders are not read."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise TraceError(Place(folder), f"cannot be read: {error.strerror}.") from None
    jsons = [name for name in names if _suffix(name) in _JSON_SUFFIXES]
    logs = list(filter(is_log, names))
    if not (chosen := _aiperf_traffic(jsons) or jsons or logs):
        endings = ", ".join(f".{suffix}" for suffix in _JSON_SUFFIXES + _LOG_SUFFIXES)
        raise TraceError(Place(folder), f"the folder has no file ending in {endings}.")
    for name in sorted({*jsons, *logs} - {*chosen}):
        effect = f"It was passed over for {chosen[0]}. Name a file to have it read."
        notes.add(Place(os.path.join(folder, name)), "another kind of file in the folder", effect)
    return [os.path.join(folder, name) for name in chosen]


def _aiperf_traffic(names: list[str]) -> list[str]:
    """What to read in a folder of AIPerf's results: the raw export, or else the inputs.

    Both hold the same traffic, and the other files there are reports.
    """
    if "inputs.json" not in names:
        return []
    return [name for name in names if name.endswith("_raw.jsonl")] or (
        ["inputs.json"] if any(name.endswith("_aiperf.json") for name in names) else []
    )


def _suffix(path: str) -> str:
    return found[1] if (found := _SUFFIX.search(path.lower())) else ""


def text_chunks(path: str) -> Iterator[str]:
    """A file's text. Gzip and the encoding are recognized by the content, and not by the name."""
    try:
        with _Counted(_open(path)) as file:
            is_packed = file.peek().startswith(_GZIP_MAGIC)
            data = gzip.GzipFile(fileobj=file) if is_packed else file
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), _MARK_UNDECODABLE)
            while chunk := text.read(CHUNK):
                if is_packed and data.tell() > max(FREE_EXPANSION, GREATEST_EXPANSION * file.taken):
                    raise _DamagedFile(
                        f"the gzip data unpacks to over {GREATEST_EXPANSION} times its size."
                        " If it really is a trace, unpack it first."
                    )
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _DamagedFile(f"the gzip data is damaged or cut short ({error}).") from None
    except OSError as error:
        raise TraceError(Place(name_of(path)), f"cannot be read: {error.strerror}.") from None


def _open(path: str) -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb")


class _Counted(io.BufferedReader):
    """Counts the bytes read, since `tell` does not work on a pipe."""

    taken = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.taken += len(data := super().read(size))
        return data


def count_parts(text: str) -> int:
    """Estimate the lists, objects and strings in JSON without parsing it.

    Brackets inside a string count too: it may hold JSON that is parsed later.
    """
    return text.count("[") + text.count("{") + text.count('"') // 2


def json_rows(
    name: str, chunks: Iterator[str], warn: Callable[[Place, str], None]
) -> Iterator[tuple[Place, Row]]:
    """The objects in the text: one on each line, indented over many, or the items of an array.

    It tries to parse an object, and if the text ends first, reads more and tries again. ijson would
    stream, but it refuses the NaN and Infinity that Python's loggers write.
    """
    text, at, line = "", 0, 1
    item, is_first = 0, True  # `item` is 0 outside an array
    while True:
        start = gap.end() if (gap := _GAP.match(text, at)) else at
        place = Place(name, line + text.count("\n", at, start), f"item {item}" if item else "")
        if text.startswith("]" if item else "[", start):
            item, end = 0 if item else 1, start + 1
        elif parsed := _parse(place, text, start):
            row, end = parsed
            yield place, row
            item, is_first = item and item + 1, False
        elif more := read_more(place, text[at:], chunks):
            text, at = text[at:] + more, 0
            continue
        else:
            break
        at, line = end, line + text.count("\n", at, end)
    if (rest := text[start:]) and not rest.startswith("{"):
        raise _not_json(place, json.JSONDecodeError("Expecting an object", rest, 0), 0)
    if item or (rest and (is_first or "\n" in rest)):
        raise TraceError(place, "the file ends before this JSON does.")
    if rest:
        warn(place, "the last line is cut short, and was skipped.")


def _parse(place: Place, text: str, start: int) -> tuple[Row, int] | None:
    """The object and its end, or None if the text ends first."""
    try:
        row, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or _PART_OF_A_TOKEN.fullmatch(text, error.pos):
            return None
        raise _not_json(place, error, start) from None
    except KeyError as error:
        raise TraceError(place, f"the field {quote(error.args[0])} has two values.") from None
    except RecursionError:
        raise TraceError(place, "the JSON is nested too deep.") from None
    except ValueError:
        raise TraceError(place, "a number has too many digits.") from None
    check_size(place, end - start, count_parts(text[start:end]))
    if not isinstance(row, dict):
        raise TraceError(place, f"expected a JSON object, found {quote(row)}.")
    return row, end


def read_more(place: Place, held: str, chunks: Iterator[str]) -> str:
    """The text that follows `held`, which is an unfinished row. Empty at the end of the file.

    The caller parses the row again from its start, so this reads enough to make it four times as
    long, which keeps the total work linear. Raises TraceError if `held` is past a limit.
    """
    more, length, parts = [], len(held), count_parts(held)
    check_size(place, length, parts)
    try:
        for chunk in chunks:
            more.append(chunk)
            length, parts = length + len(chunk), parts + count_parts(chunk)
            if length > min(4 * len(held), LONGEST_ROW) or parts > MOST_PARTS:
                break
    except _DamagedFile as error:
        raise TraceError(place, str(error)) from None
    return "".join(more)


def check_size(place: Place, length: int, parts: int) -> None:
    if length > LONGEST_ROW:
        raise TraceError(place, f"the line or object is longer than {LONGEST_ROW >> 20} MiB.")
    if parts > MOST_PARTS:
        cause = f"the line or object has over {MOST_PARTS:,} lists, objects and strings."
        raise TraceError(place, cause)


def _not_json(place: Place, error: json.JSONDecodeError, start: int) -> TraceError:
    where = f"character {error.pos - start + 1}"
    if lines := error.doc.count("\n", start, error.pos):
        where = f"line {(place.line or 1) + lines}, column {error.colno}"
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if UNDECODABLE in found:
        return TraceError(place, f"not Unicode text at {where}. Give JSON, plain or gzipped.")
    shown = quote(found) if found else "the end of the line"
    cause = error.msg.removesuffix(" at")
    return TraceError(place, f"not JSON at {where} ({cause}; found {shown}).")


def _without_conflicts(pairs: list[tuple[str, object]]) -> Row:
    """Raises KeyError for a field with two values."""
    row = dict(pairs)
    for name, value in pairs if len(row) < len(pairs) else ():
        if row[name] is not value and row[name] != value:
            raise KeyError(name)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts)
