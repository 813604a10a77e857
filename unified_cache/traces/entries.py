"""From text to JSON objects, each with its place, holding one at a time.

They may be on a line each, indented over many lines, or the items of an array. `json` parses them,
not ijson, which refuses the NaN and Infinity that Python's loggers write.
"""

import json
import re
from collections.abc import Callable, Iterator

from unified_cache.traces import files
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.trace import Place, TraceError

LONGEST_ENTRY = 256 << 20
"""Characters in a line, or in an object that spans lines."""
MOST_PARTS = 1 << 21
"""Lists, objects and strings in it. Each takes 50 to 250 bytes, however short its text."""

_GAP = re.compile(r"[\s,\ufeff]*")  # joined files have byte-order marks in the middle
_PART_OF_A_TOKEN = re.compile(r"[-+.\w\\\x00]{0,12}")


def count_parts(text: str) -> int:
    """Brackets inside a string count too: it may hold JSON that is parsed later."""
    return text.count("[") + text.count("{") + text.count('"') // 2


def entries(
    name: str, chunks: Iterator[str], warn: Callable[[Place, str], None]
) -> Iterator[tuple[Place, Row]]:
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
        raise not_json(place, json.JSONDecodeError("Expecting an object", rest, 0), 0)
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
        raise not_json(place, error, start) from None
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
    """Growing by a factor keeps parsing linear. Stopping at a limit bounds what is ever parsed."""
    more, length, parts = [], len(held), count_parts(held)
    check_size(place, length, parts)
    try:
        for chunk in chunks:
            more.append(chunk)
            length, parts = length + len(chunk), parts + count_parts(chunk)
            if length > min(4 * len(held), LONGEST_ENTRY) or parts > MOST_PARTS:
                break
    except files.DamagedFile as error:
        raise TraceError(place, str(error)) from None
    return "".join(more)


def check_size(place: Place, length: int, parts: int) -> None:
    if length > LONGEST_ENTRY:
        raise TraceError(place, f"the line or object is longer than {LONGEST_ENTRY >> 20} MiB.")
    if parts > MOST_PARTS:
        cause = f"the line or object has over {MOST_PARTS:,} lists, objects and strings."
        raise TraceError(place, cause)


def not_json(place: Place, error: json.JSONDecodeError, start: int) -> TraceError:
    where = f"character {error.pos - start + 1}"
    if lines := error.doc.count("\n", start, error.pos):
        where = f"line {(place.line or 1) + lines}, column {error.colno}"
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if files.UNDECODABLE in found:
        return TraceError(place, f"not Unicode text at {where}. Give JSON, plain or gzipped.")
    shown = quote(found) if found else "the end of the line"
    cause = error.msg.removesuffix(" at")
    return TraceError(place, f"not JSON at {where} ({cause}; found {shown}).")


def _object(pairs: list[tuple[str, object]]) -> Row:
    """Raises KeyError for a field with two values."""
    row = dict(pairs)
    for name, value in pairs if len(row) < len(pairs) else ():
        if row[name] is not value and row[name] != value:
            raise KeyError(name)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
