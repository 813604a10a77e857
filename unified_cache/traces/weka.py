"""WEKA's format: an object for each conversation, whose requests may nest those of sub-agents."""

from collections.abc import Hashable, Iterator

from unified_cache.traces import fields
from unified_cache.traces.block_size import BlockSize
from unified_cache.traces.trace import Arrival, Place, TraceError

DEEPEST_AGENT = 32


def arrivals(place: Place, row: fields.Row, size: BlockSize) -> Iterator[Arrival]:
    size.state(place, row)
    scope = row.get("hash_id_scope") or "local"
    if scope not in ("local", "global"):
        raise TraceError(
            place, f"hash_id_scope must be local or global, not {fields.quote(scope)}."
        )
    return _agent(place, row, size, object() if scope == "local" else None, start=0, depth=0)


def _agent(
    place: Place, agent: fields.Row, size: BlockSize, scope: Hashable, start: float, depth: int
) -> Iterator[Arrival]:
    if depth > DEEPEST_AGENT:
        raise TraceError(
            place._replace(within=""), f"sub-agents are nested over {DEEPEST_AGENT} deep."
        )
    requests = fields.required(place, agent, "requests")
    if not isinstance(requests, list):
        raise TraceError(place, f"requests must be a list, not {fields.quote(requests)}.")
    places = [place.inside(f"request {number + 1}") for number in range(len(requests))]
    times = list(map(_seconds, places, requests))
    # Some writers count a sub-agent's times from its own start, others from the conversation's.
    origin = start if min(times, default=0) < start else 0
    for here, time, row in zip(places, times, requests, strict=True):
        if row.get("type") == "subagent" or isinstance(row.get("requests"), list):
            yield from _agent(here, row, size, scope, origin + time, depth + 1)
            continue
        tokens = fields.length(here, row, "in", least=1)
        output = fields.length(here, row, "out", least=0)
        ids = fields.block_ids(here, row)
        size.fit(here, tokens, len(ids))
        yield Arrival(here, origin + time, tokens, output, ids, scope)


def _seconds(place: Place, row: object) -> float:
    if not isinstance(row, dict):
        raise TraceError(place, f"expected a JSON object, found {fields.quote(row)}.")
    if (seconds := fields.number(fields.required(place, row, "t"))) is None:
        raise TraceError(place, f"t must be a number of seconds, not {fields.quote(row['t'])}.")
    return seconds
