"""AIPerf's inputs.json and its raw export.

A payload in either may hold only its new turn, which AIPerf sends after the session's earlier turns
and replies. The reader does the same: the payloads [system, q1] and [system, q2] become the prompts
[system, q1] and [system, q1, a1, q2]. If the file lacks a1, a `stand_in` of its length is used.
"""

from collections.abc import Hashable
from functools import partial
from itertools import pairwise

from unified_cache.traces import fields
from unified_cache.traces.exchange import Api, Exchange, find_exchange, visible_text
from unified_cache.traces.fields import Row, inner, objects, quote
from unified_cache.traces.formats import Reading
from unified_cache.traces.prompts import stand_in
from unified_cache.traces.request_log import ChainedTurn, Items, RequestLog
from unified_cache.traces.timeline import Position, counts_agree
from unified_cache.traces.trace import Place, Trace, TraceError

_HISTORY = {Api.CHAT: "messages", Api.ANTHROPIC: "messages", Api.RESPONSES: "input"}
"""The field of a request that holds the conversation, for each API that has one."""
_ADDED = "a reply that no payload holds"
"""The `id` of the replies that this reader adds to a conversation."""
_FIRST_ERROR_STATUS = 400


def is_inputs(row: Row) -> bool:
    return any("payloads" in session for session in objects(row.get("data")))


def is_raw_record(row: Row) -> bool:
    return "payload" in row and "request_start_ns" in inner(row, "metadata")


def is_metrics_record(row: Row) -> bool:
    return "metrics" in row and "request_start_ns" in inner(row, "metadata")


class Inputs:
    """Reads inputs.json. It has no times, so all sessions start together and take turns."""

    def __init__(self, reading: Reading) -> None:
        self._sessions = _Sessions(reading)
        self._count = 0

    def add(self, place: Place, row: Row) -> None:
        for at, session in enumerate(fields.listed(place, row, "data")):
            here, self._count = place.inside(f"session {at + 1}"), self._count + 1
            if not isinstance(session, dict):
                raise TraceError(here, f"expected a JSON object, found {quote(session)}.")
            for turn, payload in enumerate(fields.listed(here, session, "payloads")):
                record = {"timestamp": turn, "request": payload}
                self._sessions.add(here.inside(f"payload {turn + 1}"), record, self._count, turn)

    def finish(self) -> Trace | None:
        if (trace := self._sessions.finish()) is not None:  # a turn's number only gave the order
            trace.records = [record._replace(seconds=None) for record in trace.records]
        return trace


class RawExport:
    """Reads what --export-level raw writes: a row for each request, with its response."""

    def __init__(self, reading: Reading) -> None:
        self._sessions, self._notes = _Sessions(reading), reading.notes

    def add(self, place: Place, row: Row) -> None:
        about, answers = inner(row, "metadata"), objects(row.get("responses"))
        status = fields.integer(row.get("status")) or 0
        if status >= _FIRST_ERROR_STATUS or (row.get("error") and not (status or answers)):
            self._notes.add(place, "a request that failed", "It was skipped.")
            return
        packets = [packet for answer in answers for packet in objects(answer.get("packets"))]
        record = {
            "timestamp": about.get("request_start_ns"),
            "request": row.get("payload"),
            "response": [packet.get("value") for packet in packets if packet.get("name") == "data"]
            or "".join(str(answer.get("text") or "") for answer in answers)
            or None,
        }
        # A conversation may be played many times, each under a correlation id of its own.
        names = about.get("conversation_id"), about.get("x_correlation_id")
        session = str(names) if any(names) else None
        self._sessions.add(place, record, session, fields.integer(about.get("turn_index")) or 0)

    def finish(self) -> Trace | None:
        return self._sessions.finish()


class _Sessions:
    """Puts the earlier turns in front of a payload that lacks them, as AIPerf does to send it."""

    def __init__(self, reading: Reading) -> None:
        self._log, self._notes = RequestLog(reading), reading.notes
        self._stand_ins: dict[str, int] = {}

    def add(self, place: Place, record: Row, session: Hashable, turn: int) -> None:
        found = find_exchange(place, record)
        items = found.request.get(_HISTORY[found.api]) if found.api in _HISTORY else None
        if found.api is Api.RESPONSES and isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if session is None or not isinstance(items, list) or found.parent:
            self._log.add(place, found)
            return
        parent = None if turn == 0 or self._is_whole(place, found, items) else (session, turn - 1)
        complete = partial(self._complete, place, found, items, stand_in(session, turn))
        names = ((session, turn), found.name) if found.name else ((session, turn),)
        self._log.chains.add(ChainedTurn(names, parent, self._log.timeline.mark(), complete))

    def finish(self) -> Trace | None:
        return self._log.finish()

    def _is_whole(self, place: Place, found: Exchange, items: Items) -> bool:
        """Whether a payload has its earlier turns: it holds a reply, or is as long as counted."""
        if "assistant" in [role for role in map(_role, items) if role != "system"][1:]:
            return True
        stated = found.prompt_length
        return bool(stated and counts_agree(len(self._log.prompts_of(place, found)[0]), stated))

    def _complete(
        self,
        place: Place,
        found: Exchange,
        items: Items,
        unknown_reply: str,
        history: Items | None,
        position: Position,
    ) -> Items:
        """Add a payload after the earlier turns: see `ChainedTurn.complete`."""
        if history is None:
            kind = "a turn whose earlier turns are not in the log"
            self._notes.add(place, kind, "It is played without them.")
        elif history:
            items = _new_turn(history, items)
            effect = "It is played after the session's earlier turns and replies."
            self._notes.add(place, "a payload with only its new turn", effect)
        # Drop a reply that we added if the next payload starts with its own copy of it.
        messages = [
            each
            for each, after in pairwise([*(history or ()), *items, None])
            if not (_is_added(each) and _role(after) == "assistant")
        ]
        whole = found.with_request(**{_HISTORY[found.api]: messages})
        self._log.add_complete(place, whole, position, self._stand_ins if history else None)
        if not (reply := visible_text(found.response)):
            reply = unknown_reply
            self._stand_ins[reply] = self._log.output_length(place, found)
        return [*items, {"role": "assistant", "content": reply, "id": _ADDED}]


def _new_turn(history: Items, items: Items) -> Items:
    """The payload's items, less those that repeat the session's start, such as a system prompt."""
    sent = [each for each in history if not _is_added(each)]
    repeated = 0
    while repeated < min(len(sent), len(items) - 1) and sent[repeated] == items[repeated]:
        repeated += 1
    return items[repeated:]


def _role(item: object) -> object:
    return item.get("role") if isinstance(item, dict) else None


def _is_added(item: object) -> bool:
    return isinstance(item, dict) and item.get("id") == _ADDED
