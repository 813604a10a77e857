"""Logs of API requests, and data sets of whole conversations in OpenAI's or ShareGPT's form.

One reader takes both, since their rows can look alike. A request goes straight to `RequestLog`. A
conversation is split into turns: each reply is the output of a request whose prompt is all that
came before it. Some loggers write each request with its reply appended, so that its row looks like
a conversation too. Such rows repeat each other's turns, and a repeated turn is played once:

    rows        q1 a1  |  q1 a1 q2 a2  |  q3 a3 q4 a4
    requests    q1     |  q1 a1 q2     |  q3, then q3 a3 q4
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import xxhash

from unified_cache.traces.exchange import TIMES, Api, Exchange, find_exchange, visible_text
from unified_cache.traces.fields import Row, decoded, objects, quote, required
from unified_cache.traces.formats import Reading, litellm
from unified_cache.traces.request_log import LIMITS, SCOPES, RequestLog
from unified_cache.traces.trace import Place, Record, Trace, TraceError

_COLUMNS = ("conversations", "conversation")
_ROLES = {
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "ai", "chatgpt", "bard", "bing", "model", "function_call"),
    "system": ("system",),
    "tool": ("tool", "observation", "function_response"),
}
_ROLE_OF = {speaker: role for role, speakers in _ROLES.items() for speaker in speakers}
"""OpenAI's role for each name that data sets have in `from` or `role`."""
_OF_A_REQUEST = (*LIMITS, "usage", "completion_tokens", "output_tokens", "continue_final_message")
"""A row with one of these is a single request, even if it ends with the start of a reply."""


class _Turn(NamedTuple):
    start: int
    end: int
    """The reply is the messages from `start` to `end`."""
    keys: frozenset[int]
    """Turns that share a key are the same turn."""


def is_sharegpt(row: Row) -> bool:
    return row.get("messages") is None and _column(row) is not None


class ChatLog:
    def __init__(self, reading: Reading) -> None:
        self._log, self._notes = RequestLog(reading), reading.notes
        self._most_open = reading.conversations
        self._last_turns: set[int] = set()
        self._earlier_turns: set[int] = set()
        """The keys of the turns that end a row, and of those that do not."""
        self._rows: list[tuple[Place, list[tuple[int, frozenset[int]]]]] = []
        """The rows that gave several requests, with each request's number and keys."""
        self._unsure: list[tuple[Place, frozenset[int]]] = []
        """Rows with earlier turns but no final reply, and the keys of the last answered turn."""

    def add(self, place: Place, row: Row) -> None:
        if litellm.is_record(row):
            if (record := litellm.as_request(place, row, self._notes)) is not None:
                self._log.add(place, find_exchange(place, record))
            return
        found = find_exchange(place, _as_openai(place, row))
        if found.api not in (Api.CHAT, Api.ANTHROPIC):
            self._log.add(place, found)
            return
        messages = _messages(place, found.request["messages"])
        turns = list(_turns(messages, found.request))
        if turns and (is_sharegpt(row) or _is_whole(found, messages[-1])):
            self._add_conversation(place, found, messages, turns)
        elif is_sharegpt(row):
            self._notes.add(place, "a conversation in which no user speaks", "It was skipped.")
        else:
            self._last_turns.update(*(turn.keys for turn in turns[-1:]))
            self._log.add(place, found)
            if turns[1:] and not _is_request(found):
                self._unsure.append((place, turns[-2].keys))

    def finish(self) -> Trace | None:
        """Drop the turns that other rows repeat, and interleave the conversations that remain.

        This has to wait for the last row, since a log may have its newest row first.
        """
        for place, (*earlier, (last, last_keys)) in self._rows:
            # A row that another row continues is one request of a log, and not a conversation.
            is_continued = not last_keys.isdisjoint(self._earlier_turns)
            kept = []
            for number, keys in earlier:
                if is_continued or not keys.isdisjoint(self._last_turns):
                    self._log.timeline.drop(number)
                    self._note_repeat(place)
                else:
                    kept.append(number)
            if kept:
                self._log.timeline.join([*kept, last])
                effect = f"It is played turn by turn, with up to {self._most_open:,} open at once."
                self._notes.add(place, "a whole conversation", f"{effect} See --conversations.")
        for place, keys in self._unsure:
            if keys.isdisjoint(self._last_turns):  # in a log, that turn has a row of its own
                effect = "It is played as one request. To play its turns, end it with a reply."
                self._notes.add(place, "a row with earlier turns that no other row has", effect)
        if (trace := self._log.finish()) is not None:
            trace.records = _taking_turns(trace.records, self._most_open)
        return trace

    def _add_conversation(
        self, place: Place, found: Exchange, messages: list[object], turns: list[_Turn]
    ) -> None:
        times = {name: found.request.get(name) for name in TIMES}
        played = []
        for count, (start, end, keys) in enumerate(turns, 1):
            is_last = count == len(turns)
            is_new = keys.isdisjoint(self._last_turns) and keys.isdisjoint(self._earlier_turns)
            (self._last_turns if is_last else self._earlier_turns).update(keys)
            if not (is_new or is_last):
                self._note_repeat(place)
                continue
            reply: Row = {"choices": [{"message": messages[start:end]}]} if end > start else {}
            request = {**found.request, "messages": messages[:start]}
            turn = Exchange(found.api, request, [times, reply], reply)
            played.append((self._log.add_complete(place.inside(f"turn {count}"), turn), keys))
        if played[1:]:
            self._rows.append((place, played))

    def _note_repeat(self, place: Place) -> None:
        kind = "a conversation that repeats turns of another, as in a log"
        self._notes.add(place, kind, "Those turns are not played again.")


def _column(row: Row) -> list[object] | None:
    values = (decoded(row.get(name)) for name in _COLUMNS)
    return next((value for value in values if isinstance(value, list)), None)


def _as_openai(place: Place, row: Row) -> Row:
    """Rewrite a ShareGPT row, with its `system` and `tools` columns, as a chat request."""
    if not is_sharegpt(row):
        return row
    messages = _messages(place, _column(row))
    system = row.get("system") or row.get("system_prompt")
    if system and not any(each.get("role") == "system" for each in objects(messages)):
        messages.insert(0, {"role": "system", "content": system})
    read = (*_COLUMNS, "system", "system_prompt")
    others = {name: value for name, value in row.items() if name not in read}
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in objects(decoded(row.get("tools")))
    ]
    return {**others, "messages": messages, "tools": tools}


def _messages(place: Place, value: object) -> list[object]:
    """The messages with OpenAI's roles. Malformed ones are kept, for `Prompts` to refuse."""
    messages = decoded(value)
    return [_message(place, each) for each in messages] if isinstance(messages, list) else []


def _message(place: Place, message: object) -> object:
    if not isinstance(message, dict) or not {"role", "from"} & message.keys():
        return message
    speaker = message.get("role", message.get("from"))
    role = _ROLE_OF.get(str(speaker).strip().lower())
    if "role" in message:
        return {**message, "role": role or speaker}
    if role is None:
        raise TraceError(place, f"from is {quote(speaker)}. Give one of: {', '.join(_ROLE_OF)}.")
    return {"role": role, "content": required(place, message, "value")}


def _is_request(found: Exchange) -> bool:
    """Whether the row has a wrapper, a response, or a field that only a single request has."""
    return found.around != [found.request] or any(map(found.request.get, _OF_A_REQUEST))


def _is_whole(found: Exchange, last: object) -> bool:
    """Whether the row ends with a reply, and has no sign of being one request."""
    if _is_request(found):
        return False
    return isinstance(last, dict) and last.get("role") == "assistant" and not last.get("prefix")


def _turns(messages: list[object], request: Row) -> Iterator[_Turn]:
    """A turn for each reply to a user, and one for any last messages that have no reply.

    Between two rows of a log, a client may rewrite the last reply or the system prompt. So a turn
    has a key for its prompt, and one for all but the system prompt up to the end of its reply.
    """
    scope = ascii([request.get(name) for name in SCOPES]).encode()
    prompt, dialogue = xxhash.xxh3_64(scope), xxhash.xxh3_64(b"dialogue" + scope)
    start, is_asked = 0, False
    rows = [each if isinstance(each, dict) else {} for each in messages]
    for is_reply, group in groupby(rows, lambda each: each.get("role") == "assistant"):
        run, before = list(group), prompt.intdigest()
        for message in run:
            role = message.get("role")
            said = ascii((role, visible_text(message))).encode()
            prompt.update(said)
            if role not in ("system", "developer"):
                dialogue.update(said)
                is_asked |= not is_reply
        end = start + len(run)
        if is_asked and is_reply:
            yield _Turn(start, end, frozenset((before, dialogue.intdigest())))
        elif is_asked and end == len(rows):
            yield _Turn(end, end, frozenset((prompt.intdigest(),)))
        start = end


def _taking_turns(records: Sequence[Record], most_open: int) -> list[Record]:
    """Interleave conversations: in each round, every open one has a turn.

    When one ends, the next opens. With two open at once, A1 A2 A3 B1 C1 C2 becomes A1 B1, A2 C1,
    A3 C2. Lone requests count as conversations of one turn, and so keep their order.
    """
    free_from = [0] * min(most_open, len(records))  # a heap: the rounds in which one can open
    rounds: list[int] = []
    for conversation, group in groupby(records, lambda record: record.conversation):
        count = len(list(group))
        for turns in [1] * count if conversation is None else [count]:
            first = heapq.heapreplace(free_from, free_from[0] + turns)
            rounds += range(first, first + turns)
    return [records[at] for at in sorted(range(len(records)), key=rounds.__getitem__)]
