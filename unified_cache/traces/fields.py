"""Reads the values in a row, however their writer spelled them, or says what is wrong."""

import json
import math
import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from unified_cache.traces.trace import Place, TraceError

Row = dict[str, object]
"""One JSON object of a file."""

LONGEST_TEXT = 1 << 25
"""The most tokens, or characters, in a prompt or an output."""

# msgspec would take "1.000", a thousand in much of the world, for 1, and the hash "0e12" for 0.
_DOUBTFUL = re.compile(r"[^-.0-9]|\.[0-9]{3}")
_QUOTED = 40

CUT = "..."
"""What SGLang logs for the middle of a long text or list, at its default --log-requests-level."""
LOG_LEVEL_REMEDY = "Run the server with --log-requests-level 3."

_KEPT_AT_EACH_END = 1024


def quote(value: object) -> str:
    """The start of a value as JSON, for a message. Cheap however large or deep the value is."""
    text = ""
    for part in json.JSONEncoder().iterencode(value):
        if len(text := text + part) > _QUOTED:
            return text[:_QUOTED] + "..."
    return text


def decoded(value: object) -> object:
    """Parse a string that holds JSON, as loggers often write it. Leave other values alone."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def inner(row: Row, name: str) -> Row:
    """The object in that field, or an empty one."""
    return value if isinstance(value := row.get(name), dict) else {}


def objects(value: object) -> list[Row]:
    """The JSON objects in a list. Anything else is ignored, with no error."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def required(place: Place, row: Row, name: str) -> object:
    if name not in row:
        raise TraceError(place, f"the field {name} is missing.")
    return row[name]


def integer(value: object) -> int | None:
    """The 7 in 7, 7.0 or "7". None if the value is not clearly a whole number."""
    if isinstance(value, str) and _DOUBTFUL.search(value := value.strip()):
        return None
    try:
        return msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return None


def length(place: Place, row: Row, name: str, least: int) -> int:
    number = integer(value := required(place, row, name))
    if number is None or not least <= number <= LONGEST_TEXT:
        raise TraceError(
            place,
            f"{name} must be a whole number from {least} to {LONGEST_TEXT}, not {quote(value)}.",
        )
    return number


def listed(place: Place, row: Row, name: str) -> list[object]:
    if not isinstance(value := required(place, row, name), list):
        raise TraceError(place, f"{name} must be a list, not {quote(value)}.")
    return value


def block_ids(place: Place, row: Row, name: str = "hash_ids") -> list[Hashable]:
    ids: list[Hashable] = listed(place, row, name)
    return ids if set(map(type, ids)) <= {int} else [block_id(place, name, each) for each in ids]


def block_id(place: Place, name: str, value: object) -> Hashable:
    if (number := integer(value)) is not None:
        return number
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise TraceError(place, f"{name} must hold whole numbers or strings, not {quote(value)}.")


def number(value: object) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(result := float(value)):
                return result
    return None


def time(place: Place, row: Row, name: str) -> float | datetime | None:
    """A number, in any unit, or an ISO 8601 time."""
    if (value := row.get(name)) is None:
        return None
    if (result := number(value)) is not None:
        return result
    if isinstance(value, str):
        with suppress(ValueError):
            date = datetime.fromisoformat(value.strip())
            return date if date.tzinfo else date.replace(tzinfo=UTC)
    raise TraceError(place, f"{name} must be a number or an ISO 8601 time, not {quote(value)}.")


def refuse_if_cut(place: Place, value: object) -> None:
    """Raise if SGLang's logger has shortened this prompt: its tokens cannot be known."""
    middle = slice(_KEPT_AT_EACH_END, -_KEPT_AT_EACH_END)
    if isinstance(value, str | list) and value[middle] in (CUT, [CUT]):
        raise TraceError(place, f"SGLang cut this prompt short. {LOG_LEVEL_REMEDY}")
