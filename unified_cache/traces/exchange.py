"""Finds a request and its response in a log's record, however they are wrapped."""

from enum import Enum
from typing import NamedTuple

from unified_cache.traces import fields, replies
from unified_cache.traces.fields import Row, decoded, inner, objects
from unified_cache.traces.timeline import Time
from unified_cache.traces.trace import Place, TraceError

_REQUESTS = (
    *("body", "request", "request_body", "requestBody", "payload", "kwargs", "input"),
    *("params", "raw_request", "input_raw"),
)
_RESPONSES = ("response", "response_body", "responseBody", "output", "output_raw")
TIMES = ("timestamp", "start_time", "startTime", "time", "ts", "created_at", "created")
_DEEPEST_WRAPPER = 3

_OF_RESPONSES_API = ("instructions", "previous_response_id", "max_output_tokens", "tools")
_OF_EMBEDDINGS = ("encoding_format", "dimensions")
_ANTHROPIC_ROLES = ("system", "user", "assistant")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")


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
    """The record and its wrappers down to the request, and then the response's."""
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
        """As the server counted it."""
        for usage in [inner(layer, "usage") for layer in self.around] + self.around:
            if (tokens := fields.whole(usage.get("prompt_tokens"))) is not None:
                return tokens
            if usage.get("input_tokens") is not None:
                # Anthropic's count leaves out what its cache held or took.
                names = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
                return sum(fields.whole(usage.get(name)) or 0 for name in names)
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


def exchange(place: Place, row: Row) -> Exchange:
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
    # A wrapper may have an `input` or a `prompt` of its own, so the surest sign goes first.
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
    """A request with no sign of either API is read as chat."""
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
    """Such a request has a model and an input too."""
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
    for layer in layers:
        for name in _RESPONSES:
            if is_text and isinstance(text := layer.get(name), str):
                return [{"text": text}]  # even if the model wrote JSON
            if (response := replies.whole(layer.get(name))) is not None:
                body = response.get("body")
                has_body = not isinstance(decoded(body), str) or replies.is_stream(body)
                body = replies.whole(body) if has_body else None
                return [response] if body is None else [response, body]
    return []
