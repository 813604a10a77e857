"""Finds a request and its response in a row of a log, and tells which API they belong to.

Loggers wrap them in many ways. In this row the request is two layers down, and `around` is the row,
its "request", the "body" in that, and the "response":

    {"ts": 5, "request": {"body": {"messages": [...]}}, "response": {"usage": {...}}}
"""

import re
from enum import Enum
from typing import NamedTuple

from unified_cache.traces import fields
from unified_cache.traces.fields import Row, decoded, inner, objects
from unified_cache.traces.timeline import Time
from unified_cache.traces.trace import Place, TraceError

# The fields in which loggers put a request, a response and a time.
_REQUESTS = (
    *("body", "request", "request_body", "requestBody", "payload", "kwargs", "input"),
    *("params", "raw_request", "input_raw"),
)
_RESPONSES = ("response", "response_body", "responseBody", "output", "output_raw")
TIMES = ("timestamp", "start_time", "startTime", "time", "ts", "created_at", "created")
_DEEPEST_WRAPPER = 3

# What gives away the API of a request.
_OF_RESPONSES_API = ("instructions", "previous_response_id", "max_output_tokens", "tools")
_OF_EMBEDDINGS = ("encoding_format", "dimensions")
_ANTHROPIC_ROLES = ("system", "user", "assistant")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")

# Streamed responses.
_STREAM = re.compile(r"\s*(?:event: ?[\w.]+\s+)?data: ?\{")
_DATA = re.compile(r"^data:(.*)", re.MULTILINE)
_CHUNK_TYPES = ("message_", "content_block_", "response.")

# The fields that lead to a reply's text, in any of the APIs.
_VISIBLE = ("message", "delta", "output", "content", "text")
_GENERATED = (
    *("message", "delta", "output", "reasoning_content", "reasoning", "thinking", "summary"),
    *("content", "text", "tool_calls", "function", "name", "arguments", "partial_json"),
)


class Api(Enum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    ANTHROPIC = "Anthropic messages"
    RESPONSES = "Responses"
    TEXT = "input and output as text, as in LMCache's traces"


class Exchange(NamedTuple):
    api: Api
    request: Row
    around: list[Row]
    """The row and its wrappers down to the request, then the response and its wrapper."""
    response: Row
    """Empty if the log has none."""

    @property
    def name(self) -> str | None:
        """The id by which a later request of the Responses API can continue this one."""
        if self.api is not Api.RESPONSES or self.request.get("store") is False:
            return None
        record = self.around[0]
        names = self.response.get("id"), record.get("response_id"), self.request.get("request_id")
        return next((str(name) for name in (*names, record.get("id")) if name), None)

    @property
    def parent(self) -> str | None:
        return str(name) if (name := self.request.get("previous_response_id")) else None

    @property
    def prompt_length(self) -> int | None:
        """The prompt's tokens as the server counted them, if the log says."""
        for usage in [inner(layer, "usage") for layer in self.around] + self.around:
            if (tokens := fields.integer(usage.get("prompt_tokens"))) is not None:
                return tokens
            if usage.get("input_tokens") is not None:
                # Anthropic's input_tokens leaves out the tokens read from or written to its cache.
                names = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
                return sum(fields.integer(usage.get(name)) or 0 for name in names)
        return None

    def time(self, place: Place) -> Time:
        for layer in self.around:
            for name in TIMES:
                if layer.get(name) is not None:
                    return fields.time(place, layer, name)
        return None

    def with_request(self, **changes: object) -> "Exchange":
        return self._replace(request={**self.request, **changes})


def has_request(row: Row) -> bool:
    return bool(_layers(row))


def find_exchange(place: Place, row: Row) -> Exchange:
    if layers := _layers(row):
        request = layers[-1]
        api = _api(request)
        after = _response_layers(layers, is_text=api is Api.TEXT)
        found = Exchange(api, request, layers + after, after[-1] if after else {})
        if api is Api.CHAT and _is_anthropic(found):
            return found._replace(api=Api.ANTHROPIC)
        if api is not Api.RESPONSES or not _is_embedding(found):
            return found
    raise TraceError(place, "there is no request with messages or a prompt in it.")


def _layers(row: Row) -> list[Row]:
    # A wrapper may have an `input` of its own, so look for `messages` or `prompt` first.
    return _down_to(row, by_input=False) or _down_to(row, by_input=True)


def _down_to(row: Row, by_input: bool, depth: int = 0) -> list[Row]:
    """The row and its wrappers down to the request, which is last. Empty if it has none."""
    if row.get("messages") is not None:
        return [row]
    for name in _REQUESTS if depth < _DEEPEST_WRAPPER else ():
        wrapped = decoded(row.get(name))
        if isinstance(wrapped, dict) and (found := _down_to(wrapped, by_input, depth + 1)):
            return [row, *found]
    return [row] if (_has_input(row) if by_input else row.get("prompt") is not None) else []


def _has_input(row: Row) -> bool:
    if isinstance(row.get("input"), str):
        return any(name in row for name in (*_OF_RESPONSES_API, "model", "output", "session_id"))
    return bool(objects(row.get("input"))) or row.get("previous_response_id") is not None


def _api(request: Row) -> Api:
    if request.get("messages") is not None:
        return Api.CHAT
    # In the Responses API, `prompt` names a stored template.
    if not _has_input(request) or isinstance(request.get("prompt"), str | list):
        return Api.COMPLETIONS
    if not isinstance(request.get("input"), str) or any(map(request.get, _OF_RESPONSES_API)):
        return Api.RESPONSES
    is_text = "model" not in request or isinstance(request.get("output"), str)
    return Api.TEXT if is_text else Api.RESPONSES


def _is_anthropic(found: Exchange) -> bool:
    """Whether a request with `messages` has a sign of Anthropic's API, and none of OpenAI's."""
    request = found.request
    messages, tools = objects(decoded(request["messages"])), objects(request.get("tools"))
    parts = [part for message in messages for part in objects(message.get("content"))]
    if (
        any(each.get("role") not in _ANTHROPIC_ROLES for each in messages)
        or any(each.get("tool_calls") or each.get("reasoning_content") for each in messages)
        or any("function" in tool for tool in tools)
        or any("image_url" in part for part in parts)
    ):
        return False
    return (
        bool(request.get("system"))
        or "budget_tokens" in inner(request, "thinking")
        or found.response.get("type") == "message"
        or any("name" in tool and "parameters" not in tool for tool in tools)
        or any(part.get("type") in _ANTHROPIC_BLOCKS or "source" in part for part in parts)
    )


def _is_embedding(found: Exchange) -> bool:
    """A request for embeddings has `model` and `input`, and so looks like a Responses request."""
    return (
        any(name in found.request for name in _OF_EMBEDDINGS)
        or found.response.get("object") == "list"
        or any(
            str(layer.get(name)).endswith("/embeddings")
            for layer in found.around
            for name in ("url", "path", "endpoint")
        )
    )


def _response_layers(layers: list[Row], is_text: bool) -> list[Row]:
    """The response beside any layer of the request, and then its `body` if it has one."""
    for layer in layers:
        for name in _RESPONSES:
            if is_text and isinstance(text := layer.get(name), str):
                return [{"text": text}]  # even if the model wrote JSON
            if (response := _as_response(layer.get(name))) is not None:
                body = response.get("body")
                has_body = not isinstance(decoded(body), str) or _is_stream(body)
                body = _as_response(body) if has_body else None
                return [response] if body is None else [response, body]
    return []


def _is_stream(value: object) -> bool:
    return isinstance(value, str) and bool(_STREAM.match(value))


def _as_response(value: object) -> Row | None:
    """A response as one object. A log may hold its text, its chunks or its server-sent events."""
    value = decoded(value)
    if isinstance(value, str) and not _is_stream(value):
        return {"text": value}
    if isinstance(value, str | list):
        events = _DATA.findall(value) if isinstance(value, str) else value
        items = objects([decoded(_without_label(each)) for each in events])
        if any(map(_is_chunk, items)):
            return _joined(items)
        return {"output": items} if items else None
    return value if isinstance(value, dict) else None


def _without_label(event: object) -> object:
    return event.removeprefix("data:") if isinstance(event, str) else event


def _is_chunk(item: Row) -> bool:
    return "choices" in item or str(item.get("type")).startswith(_CHUNK_TYPES)


def _joined(chunks: list[Row]) -> Row:
    """Put the chunks of a stream together as one response, with its id, usage and output."""
    head: Row = {}
    usage: Row = {}
    deltas: list[object] = []
    done: list[object] = []
    for chunk in chunks:
        # The Responses API repeats the response as it grows, and Anthropic's opens with it.
        state = inner(chunk, "response") or inner(chunk, "message") or chunk
        head |= {name: state[name] for name in ("id", "created", "created_at") if name in state}
        usage |= {name: each for name, each in inner(state, "usage").items() if each is not None}
        if chunk.get("type") == "message_start":
            usage.pop("output_tokens", None)  # only the count at the start
        if state.get("output"):
            head["output"] = state["output"]
        if chunk.get("type") == "response.output_item.done":
            done.append(chunk.get("item"))
        deltas += [each for each in objects(chunk.get("choices")) if not each.get("index")]
        deltas += [chunk[name] for name in ("content_block", "delta") if name in chunk]
    if "output" in head or done:
        return {"output": done, **head, "usage": usage}
    return {**head, "usage": usage, "choices": [{"delta": deltas}]}


def generated_text(reply: object) -> str:
    """All that the model wrote, with its reasoning and tool calls, to count the output by."""
    return _text(reply, _GENERATED)


def visible_text(response: Row) -> str:
    """The reply that a client would send back, without reasoning or tool calls."""
    return _text(objects(response.get("choices"))[:1] or response, _VISIBLE)


def _text(reply: object, names: tuple[str, ...]) -> str:
    if isinstance(reply, list):
        return "".join(_text(each, names) for each in reply)
    if not isinstance(reply, dict):
        return reply if isinstance(reply, str) else ""
    if names is _VISIBLE and reply.get("type") == "reasoning":
        return ""
    if names is _GENERATED and reply.get("type") == "tool_use":
        return f"{reply.get('name')}{reply.get('input') or ''}"
    return "".join(_text(reply[name], names) for name in names if name in reply)
