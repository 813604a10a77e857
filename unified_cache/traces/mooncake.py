"""Mooncake's format: an object for each request, with its lengths and the ids of its blocks."""

import json
from typing import Any

from unified_cache.traces.trace import Place, Trace, TraceError

LONGEST_TEXT = 1 << 25
"""Tokens in a prompt, or in an output."""


def add_request(trace: Trace, place: Place, row: Any) -> None:
    if not isinstance(row, dict):
        raise TraceError(place, f"expected a JSON object, found {_quote(row)}.")
    for name in ("input_length", "output_length", "hash_ids"):
        if name not in row:
            raise TraceError(place, f"the field {name} is missing.")
    length = _length(place, row, "input_length", least=1)
    output = _length(place, row, "output_length", least=0)
    ids, size = row["hash_ids"], trace.block_size
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise TraceError(place, f"hash_ids must be a list of whole numbers, not {_quote(ids)}.")
    needed = -(-length // size)
    if len(ids) not in (needed, length // size):  # a partial last block may go without an id
        raise TraceError(
            place,
            f"{length} tokens make {needed} blocks of {size}, but hash_ids has {len(ids)}."
            " If the trace has another block size, give --block-size.",
        )
    trace.add(place, length, output, ids)


def _length(place: Place, row: dict[str, Any], name: str, least: int) -> int:
    value = row[name]
    if type(value) is not int or not least <= value <= LONGEST_TEXT:
        raise TraceError(
            place,
            f"{name} must be a whole number from {least} to {LONGEST_TEXT}, not {_quote(value)}.",
        )
    return value


def _quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:40] + "..."
