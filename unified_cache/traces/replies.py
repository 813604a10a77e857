"""What a model wrote, from a response of any of the APIs, whole or streamed."""

import re

from unified_cache.traces.fields import Row, decoded, inner, objects

_STREAM = re.compile(r"\s*(?:event: ?[\w.]+\s+)?data: ?\{")
_DATA = re.compile(r"^data:(.*)", re.MULTILINE)
_CHUNK_TYPES = ("message_", "content_block_", "response.")
_SHOWN = ("message", "delta", "output", "content", "text")
_WRITTEN = (
    *("message", "delta", "output", "reasoning_content", "reasoning", "thinking", "summary"),
    *("content", "text", "tool_calls", "function", "name", "arguments", "partial_json"),
)


def is_stream(value: object) -> bool:
    return isinstance(value, str) and bool(_STREAM.match(value))


def whole(value: object) -> Row | None:
    """A response as one object. A log may hold its text, its chunks or its server-sent events."""
    value = decoded(value)
    if isinstance(value, str) and not is_stream(value):
        return {"text": value}
    if isinstance(value, str | list):
        events = _DATA.findall(value) if isinstance(value, str) else value
        items = objects([decoded(_without_label(each)) for each in events])
        if any(map(_is_chunk, items)):
            return _joined(items)
        return {"output": items} if items else None
    return value if isinstance(value, dict) else None


def written(reply: object, names: tuple[str, ...] = _WRITTEN) -> str:
    if isinstance(reply, list):
        return "".join(written(each, names) for each in reply)
    if not isinstance(reply, dict):
        return reply if isinstance(reply, str) else ""
    if names is _SHOWN and reply.get("type") == "reasoning":
        return ""
    if names is _WRITTEN and reply.get("type") == "tool_use":
        return f"{reply.get('name')}{reply.get('input') or ''}"
    return "".join(written(reply[name], names) for name in names if name in reply)


def shown(response: Row) -> str:
    """The reply that a client would send back, without reasoning or tool calls."""
    return written(objects(response.get("choices"))[:1] or response, _SHOWN)


def _without_label(event: object) -> object:
    return event.removeprefix("data:") if isinstance(event, str) else event


def _is_chunk(item: Row) -> bool:
    return "choices" in item or str(item.get("type")).startswith(_CHUNK_TYPES)


def _joined(chunks: list[Row]) -> Row:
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
            usage.pop("output_tokens", None)  # so far
        if state.get("output"):
            head["output"] = state["output"]
        if chunk.get("type") == "response.output_item.done":
            done.append(chunk.get("item"))
        deltas += [each for each in objects(chunk.get("choices")) if not each.get("index")]
        deltas += [chunk[name] for name in ("content_block", "delta") if name in chunk]
    if "output" in head or done:
        return {"output": done, **head, "usage": usage}
    return {**head, "usage": usage, "choices": [{"delta": deltas}]}
