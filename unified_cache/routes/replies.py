"""Adds the explanation to the replies of the OpenAI and Anthropic APIs, as `unified_cache`.

Their SDKs keep fields that they do not know. A stream gets no chunk of ours, since many clients
expect a choice in each, and none of its chunks is held back.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from unified_cache.names import EXPLANATION

_MESSAGES = "/v1/messages"
_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", _MESSAGES
_LAST_OF_RESPONSES = "response.completed", "response.incomplete", "response.failed"
_DATA = b"data: {"


@dataclass
class _Reply:
    explanation: object = None
    id: str | None = None
    """If the route's own would not be the one in the log."""
    is_finished: bool = False
    held_start: Message | None = None
    """The headers of a reply that is no stream, since they give its length."""


def explain(
    handle: Callable[..., Awaitable[None]],
    route: object,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> Awaitable[None]:
    """Around `handle` of SGLang's routes."""
    if getattr(route, "path", None) in _ROUTES:
        scope[EXPLANATION] = reply = _Reply()
        send = partial(_send, reply, send)
    return handle(route, scope, receive, send)


async def collect(
    generate: Callable[..., AsyncGenerator[Any, None]],
    manager: object,
    obj: Any,
    request: object = None,
) -> AsyncGenerator[object, None]:
    """Around `generate_request`. Of several choices, the first to be explained stands for all."""
    reply = None
    if isinstance(request, Request):
        reply = request.scope.get(EXPLANATION)
        if reply is not None and request.scope["path"].endswith(_MESSAGES):
            reply.id = obj.rid = obj.rid or f"msg_{uuid4().hex}"
    async with aclosing(generate(manager, obj, request)) as results:
        async for result in results:
            if reply is not None:
                meta = (result[0] if isinstance(result, list) else result)["meta_info"]
                reply.explanation = reply.explanation or meta.get(EXPLANATION)
                reply.is_finished |= bool(meta.get("finish_reason"))
            yield result


async def _send(reply: _Reply, send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        is_json = MutableHeaders(scope=message).get("content-type") == "application/json"
        if is_json and message["status"] == 200 and reply.explanation:
            reply.held_start = message
            return
    elif reply.held_start is not None:
        body = _encode(_explained(json.loads(message["body"]), reply))
        MutableHeaders(scope=reply.held_start)["content-length"] = str(len(body))
        await send(reply.held_start)
        message = {**message, "body": body}
    elif reply.explanation and (reply.is_finished or b"message_start" in message["body"]):
        lines = [_explained_line(line, reply) for line in bytes(message["body"]).split(b"\n")]
        message = {**message, "body": b"\n".join(lines)}
    await send(message)


def _explained_line(line: bytes, reply: _Reply) -> bytes:
    if not line.startswith(_DATA):
        return line
    event = json.loads(line[len(_DATA) - 1 :])
    kind, choices = event.get("type"), event.get("choices")
    if kind == "message_start":  # from which the SDK builds its final message
        _explained(event["message"], reply)
    elif kind in _LAST_OF_RESPONSES:
        _explained(event["response"], reply)
    elif kind == "message_stop" or choices == [] or (choices and choices[0].get("finish_reason")):
        event[EXPLANATION] = reply.explanation
    else:
        return line
    return _DATA[:-1] + _encode(event)


def _explained(body: dict[str, object], reply: _Reply) -> dict[str, object]:
    body[EXPLANATION] = reply.explanation
    if reply.id is not None:
        body["id"] = reply.id
    return body


def _encode(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
