"""Logs of OpenAI-style chat and completion requests, bare or wrapped, with or without responses."""

from array import array
from collections.abc import Callable, Iterator
from datetime import datetime

import xxhash

from unified_cache.traces import fields
from unified_cache.traces.fields import Row
from unified_cache.traces.prompts import Prompts, decoded
from unified_cache.traces.trace import Arrival, Place, TraceError

BLOCK_SIZE = 64

_REQUESTS = ("body", "request", "request_body", "requestBody", "payload", "kwargs", "input")
_RESPONSES = ("response", "response_body", "responseBody", "output")
_TIMES = ("timestamp", "start_time", "startTime", "time", "ts", "created_at", "created")
_SCOPES = ("model", "cache_salt", "extra_key", "lora_path")
_DEEPEST_WRAPPER = 3


def layers(row: Row, depth: int = 0) -> list[Row]:
    """The row and its wrappers down to the request, which is last. Empty if it has none."""
    if row.get("messages") is not None:
        return [row]
    for name in _REQUESTS if depth < _DEEPEST_WRAPPER else ():
        inner = decoded(row.get(name))
        if isinstance(inner, dict) and (found := layers(inner, depth + 1)):
            return [row, *found]
    return [row] if row.get("prompt") is not None else []


class RequestLog:
    def __init__(self, tokenizer: str | None, block_size: int | None) -> None:
        self.block_size = block_size or BLOCK_SIZE
        self._prompts = Prompts(tokenizer)
        self._guesses = 0
        self._first_guess: Place | None = None

    def arrivals(self, place: Place, row: Row) -> Iterator[Arrival]:
        if not (around := layers(row)):
            raise TraceError(place, "there is no request with messages or a prompt in it.")
        request = around[-1]
        around += _response_layers(around)
        prompts = self._prompts.of(place, request)
        output = self._output_length(place, request, around, len(prompts))
        scope = tuple(str(request.get(name) or "") for name in _SCOPES)
        time = _time(place, around)
        for prompt in prompts:
            if not prompt:
                raise TraceError(place, "the prompt is empty.")
            tokens, size = array("I", prompt), self.block_size
            ids = [
                xxhash.xxh3_64_intdigest(tokens[at : at + size].tobytes())
                for at in range(0, len(tokens), size)
            ]
            yield Arrival(place, time, len(tokens), output, ids, scope)

    def report(self, warn: Callable[[Place, str], None]) -> None:
        if self._first_guess:
            warn(
                self._first_guess,
                f"no usage or response ({self._guesses:,} such in all). Each output is taken to"
                " have max_tokens, or else one token.",
            )
        if place := self._prompts.first_media:
            warn(place, "images and other media count as a few tokens each, here and after.")

    def _output_length(self, place: Place, request: Row, around: list[Row], prompts: int) -> int:
        choices: object = next((each["choices"] for each in around if each.get("choices")), [])
        if not isinstance(choices, list):
            raise TraceError(place, f"choices must be a list, not {fields.quote(choices)}.")
        for usage in [each.get("usage") for each in around] + around:
            for name in ("completion_tokens", "output_tokens"):
                if isinstance(usage, dict) and usage.get(name) is not None:
                    outputs = prompts * max(1, fields.whole(request.get("n")) or 1)
                    return fields.length(place, usage, name, least=0) // outputs
        if replies := choices or [each["text"] for each in around[1:] if "text" in each]:
            return len(self._prompts.encode(place, _written(replies[0])))
        self._guesses += 1
        self._first_guess = self._first_guess or place
        for name in ("max_completion_tokens", "max_tokens"):
            if request.get(name) is not None and fields.whole(request[name]) != -1:
                return fields.length(place, request, name, least=0)
        return 1


def _response_layers(around: list[Row]) -> list[Row]:
    for layer in around:
        for name in _RESPONSES:
            response = decoded(layer.get(name))
            if isinstance(response, str):
                return [{"text": response}]
            if isinstance(response, dict):
                body = decoded(response.get("body"))
                return [response, body] if isinstance(body, dict) else [response]
    return []


def _written(reply: object) -> str:
    """What the model wrote for a choice."""
    if isinstance(reply, list):
        return "".join(map(_written, reply))
    if isinstance(reply, dict):
        names = "message", "reasoning_content", "content", "text", "tool_calls", "function"
        return _written([reply.get(name) for name in (*names, "name", "arguments")])
    return reply if isinstance(reply, str) else ""


def _time(place: Place, around: list[Row]) -> float | datetime | None:
    for layer in around:
        for name in _TIMES:
            if layer.get(name) is not None:
                return fields.time(place, layer, name)
    return None
