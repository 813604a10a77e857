"""The values in a trace, as different writers spell them."""

import json
import math
import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from unified_cache.traces.trace import Place, TraceError

Row = dict[str, Any]

LONGEST_TEXT = 1 << 25
"""Tokens in a prompt, or in an output."""

# "1.000" is left out: it is a thousand in much of the world.
_WHOLE = re.compile(r"\s*([-+]?[0-9]{1,80})(?:\.00?)?\s*")
_EXACT_FLOATS = 1 << 53
_QUOTED = 40


def quote(value: Any) -> str:
    """The start of a value, however large or deep it is."""
    text = ""
    for part in json.JSONEncoder().iterencode(value):
        if len(text := text + part) > _QUOTED:
            return text[:_QUOTED] + "..."
    return text


def required(place: Place, row: Row, name: str) -> Any:
    if name not in row:
        raise TraceError(place, f"the field {name} is missing.")
    return row[name]


def whole(value: Any) -> int | None:
    if type(value) is int:
        return value
    if type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS:
        return int(value)
    if type(value) is str and (match := _WHOLE.fullmatch(value)):
        return int(match[1])
    return None


def length(place: Place, row: Row, name: str, least: int) -> int:
    number = whole(value := required(place, row, name))
    if number is None or not least <= number <= LONGEST_TEXT:
        raise TraceError(
            place,
            f"{name} must be a whole number from {least} to {LONGEST_TEXT}, not {quote(value)}.",
        )
    return number


def block_ids(place: Place, row: Row, name: str = "hash_ids") -> list[Hashable]:
    ids = required(place, row, name)
    if not isinstance(ids, list):
        raise TraceError(place, f"{name} must be a list, not {quote(ids)}.")
    return ids if set(map(type, ids)) <= {int} else [_block_id(place, each) for each in ids]


def _block_id(place: Place, value: Any) -> Hashable:
    if (number := whole(value)) is not None:
        return number
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise TraceError(place, f"hash_ids must hold whole numbers or strings, not {quote(value)}.")


def number(value: Any) -> float | None:
    if type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            if math.isfinite(result := float(value)):
                return result
    return None


def time(place: Place, row: Row, name: str) -> float | datetime | None:
    """Only the order of times matters, so a number may have any unit."""
    if (value := row.get(name)) is None:
        return None
    if (result := number(value)) is not None:
        return result
    if isinstance(value, str):
        with suppress(ValueError):
            date = datetime.fromisoformat(value.strip())
            return date if date.tzinfo else date.replace(tzinfo=UTC)
    raise TraceError(place, f"{name} must be a number or an ISO 8601 time, not {quote(value)}.")
