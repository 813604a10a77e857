"""Mooncake's format: a row for each request, with its lengths and the ids of its blocks.

    {"timestamp": 0, "input_length": 1300, "output_length": 200, "hash_ids": [0, 14, 15]}

A server's own recording (UNIFIED_CACHE_RECORD) has this format, with the fields of `Recorded` too.
"""

from collections.abc import Iterator

from unified_cache.traces import fields
from unified_cache.traces.formats import Reading
from unified_cache.traces.timeline import Arrival, BlockSize, HashedRequests
from unified_cache.traces.trace import Asked, Place, Recorded, TraceError

RECORDING_VERSION = 1
NO_PREFIXES = (
    "Lengths alone hold no prefixes: nothing says what the requests share, so no hit rate follows"
    " from them. Give a log that has the prompts, or record a server with UNIFIED_CACHE_RECORD."
)


def check_version(place: Place, row: fields.Row) -> None:
    """Refuse a row of a recording whose version we do not read."""
    name = "recording_version"
    if name not in row or (version := fields.integer(row[name])) == RECORDING_VERSION:
        return
    found = f"{name} is {fields.quote(row[name])}, and this release reads {RECORDING_VERSION}."
    is_newer = version is not None and version > RECORDING_VERSION
    raise TraceError(place, f"{found} Upgrade unified-cache." if is_newer else found)


def reader(reading: Reading) -> HashedRequests:
    return HashedRequests(_arrivals, reading.block_size, reading.place, unit=0.001)


def _arrivals(place: Place, row: fields.Row, size: BlockSize) -> Iterator[Arrival]:
    tokens = fields.length(place, row, "input_length", least=1)
    output = fields.length(place, row, "output_length", least=0)
    if "hash_ids" not in row:
        raise TraceError(place, f"the field hash_ids is missing. {NO_PREFIXES}")
    ids = fields.block_ids(place, row)
    size.state(place, row)
    size.fit(place, tokens, len(ids))
    arrival = Arrival(place, fields.time(place, row, "timestamp"), tokens, output, ids)
    is_recorded = "output_hash_ids" in row
    yield _with_recording(arrival, row) if is_recorded else arrival


def _with_recording(arrival: Arrival, row: fields.Row) -> Arrival:
    place, ids = arrival.place, arrival.ids
    start, end = (fields.number(row.get(name)) for name in ("timestamp", "end_timestamp"))
    if start is None or end is None or not ids:
        raise TraceError(place, "a recorded request needs timestamp, end_timestamp and hash_ids.")
    block = fields.length(place, row, "block_size", least=1)
    more = fields.block_ids(place, row, "output_hash_ids")
    # output_hash_ids starts at the prompt's partial last block, which the output fills up.
    with_output = [*ids[: arrival.input_length // block], *more]
    if len(with_output) != -(-(arrival.input_length + arrival.output_length) // block):
        raise TraceError(place, f"output_hash_ids has {len(more)} ids, which the lengths rule out.")
    continues = row.get("continues")
    if continues is not None:
        continues = fields.block_id(place, "continues", continues)
    queued = _amount(place, row, "queued_ms") or 0
    recorded = Recorded(start, end, ids[-1], with_output[-1], continues)
    recorded = recorded._replace(queued=queued, asked=_asked(place, row))
    return arrival._replace(recorded=recorded, ids_with_output=with_output)


def _asked(place: Place, row: fields.Row) -> Asked:
    priority, tenant = row.get("priority"), row.get("tenant")
    if priority is not None and (priority := fields.integer(priority)) is None:
        raise TraceError(place, f"priority must be whole, not {fields.quote(row['priority'])}.")
    name = None if tenant is None else str(fields.block_id(place, "tenant", tenant))
    return Asked(priority, _amount(place, row, "retain_seconds"), name, _breakpoints(place, row))


def _breakpoints(place: Place, row: fields.Row) -> tuple[int, ...]:
    given = row.get("breakpoints") or []
    lengths = [fields.integer(each) or 0 for each in given] if isinstance(given, list) else [0]
    if any(length < 1 for length in lengths):
        raise TraceError(
            place, f"breakpoints must be a list of lengths, not {fields.quote(given)}."
        )
    return tuple(lengths)


def _amount(place: Place, row: fields.Row, name: str) -> float | None:
    if row.get(name) is None:
        return None
    if (amount := fields.number(row[name])) is None or amount < 0:
        raise TraceError(place, f"{name} must be 0 or more, not {fields.quote(row[name])}.")
    return amount
