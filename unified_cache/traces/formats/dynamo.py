"""Dynamo's request traces: an event for each request that ended, with the hashes of its blocks."""

from collections.abc import Iterator

from unified_cache.traces import fields
from unified_cache.traces.exchange import find_exchange
from unified_cache.traces.fields import Row, inner, quote
from unified_cache.traces.formats import Reading
from unified_cache.traces.request_log import RequestLog
from unified_cache.traces.timeline import Arrival, BlockSize, HashedRequests
from unified_cache.traces.trace import Place, Trace, TraceError

_SCHEMAS = ("dynamo.request.trace.v1", "dynamo.agent.trace.v1")


def is_record(row: Row) -> bool:
    schema = _event(row).get("schema")
    return isinstance(schema, str) and schema.startswith("dynamo.")


class DynamoLog:
    """Reads the hashes in request_end events, or if none has any, the request_payload events."""

    def __init__(self, reading: Reading) -> None:
        self._notes, self._has_tokenizer = reading.notes, reading.prompts.has_tokenizer
        self._hashed = HashedRequests(self._arrivals, reading.block_size, reading.place, unit=0.001)
        self._payloads = RequestLog(reading)
        self._first_payload: Place | None = None
        self._payload_count = 0

    def add(self, place: Place, row: Row) -> None:
        event = _event(row)
        if (schema := fields.required(place, event, "schema")) not in _SCHEMAS:
            raise TraceError(place, f"schema is {quote(schema)}, and {_SCHEMAS[0]} is read.")
        kind, payload = event.get("event_type"), inner(event, "payload")
        if kind == "request_end" and inner(event, "request").get("replay") is not None:
            self._hashed.add(place, event)
        elif kind == "request_end":
            self._notes.add(place, "a request_end event with no replay hashes", "It was skipped.")
        elif kind == "request_payload" and payload.get("request") is not None:
            self._first_payload = self._first_payload or place
            self._payload_count += 1
            if self._has_tokenizer and not self._hashed:
                timed = {**payload, "timestamp": event.get("event_time_unix_ms")}
                self._payloads.add(place, find_exchange(place, timed))
        else:
            self._notes.add(place, f"an event of type {quote(kind)}", "It has no prompt to play.")

    def finish(self) -> Trace | None:
        if self._first_payload is None:
            return self._hashed.finish()
        if self._hashed:
            kind = "a request_payload event"
            effect = "The hashes of request_end are played instead."
            self._notes.add(self._first_payload, kind, effect, self._payload_count)
            return self._hashed.finish()
        if not self._has_tokenizer:
            cause = "no request has hashes, and this one has text. Give --tokenizer NAME_OR_FOLDER."
            raise TraceError(self._first_payload, cause)
        return self._payloads.finish()

    def _arrivals(self, place: Place, event: Row, size: BlockSize) -> Iterator[Arrival]:
        request = inner(event, "request")
        replay = inner(request, "replay")
        tokens = fields.length(place, replay, "input_length", least=1)
        ids = fields.block_ids(place, replay, "input_sequence_hashes")
        size.state(place, {"block_size": fields.length(place, replay, "trace_block_size", least=1)})
        size.fit(place, tokens, len(ids))
        if request.get("output_tokens") is None:
            self._notes.add(place, "no output_tokens", "Each output is taken to have one token.")
            output = 1
        else:
            output = fields.length(place, request, "output_tokens", least=0)
        if (time := fields.time(place, request, "request_received_ms")) is None:
            end = fields.number(event.get("event_time_unix_ms"))
            time = None if end is None else end - (fields.number(request.get("total_time_ms")) or 0)
        yield Arrival(place, time, tokens, output, ids, str(request.get("model") or ""))


def _event(row: Row) -> Row:
    """The event in a row. Dynamo's file sinks put it under "event"."""
    return inner(row, "event") or row
