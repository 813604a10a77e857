"""WEKA's format: a row for each conversation, whose requests may nest those of sub-agents.

    {"block_size": 64, "requests": [
      {"t": 0, "in": 130, "out": 20, "hash_ids": [1, 2]},
      {"t": 9, "type": "subagent", "requests": [{"t": 0, "in": 70, "out": 5, "hash_ids": [3]}]}]}

Conversations share no blocks, unless their `hash_id_scope` is "global".
"""

from collections.abc import Hashable, Iterator

from unified_cache.traces import fields
from unified_cache.traces.formats import Reading
from unified_cache.traces.timeline import Arrival, BlockSize, HashedRequests
from unified_cache.traces.trace import Place, TraceError

DEEPEST_AGENT = 32


def reader(reading: Reading) -> HashedRequests:
    return HashedRequests(_arrivals, reading.block_size, reading.place, unit=1)


def _arrivals(place: Place, row: fields.Row, size: BlockSize) -> Iterator[Arrival]:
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
    """The requests of an agent that began at `start`, with those of its sub-agents."""
    if depth > DEEPEST_AGENT:
        raise TraceError(
            place._replace(within=""), f"sub-agents are nested over {DEEPEST_AGENT} deep."
        )
    requests = fields.listed(place, agent, "requests")
    places = [place.inside(f"request {number + 1}") for number in range(len(requests))]
    times = list(map(_seconds, places, requests))
    # Some writers count a sub-agent's times from its own start, others from the conversation's.
    origin = start if min(times, default=0) < start else 0
    for here, time, row in zip(places, times, fields.objects(requests), strict=True):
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
