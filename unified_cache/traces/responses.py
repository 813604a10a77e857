"""OpenAI's Responses API. Parts that SGLang has no text for become placeholders."""

from unified_cache.traces import fields, replies
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.notes import Notes
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.tool_choice import offered_tools
from unified_cache.traces.trace import Place

_RESULTS = ("function_call_output", "custom_tool_call_output")
_ITEMS = (None, "message", "reasoning", "function_call", "custom_tool_call", *_RESULTS)


def input_items(place: Place, request: Row) -> list[object]:
    if isinstance(text := request.get("input"), str):
        return [{"role": "user", "content": text}]
    return [] if text is None else fields.listed(place, request, "input")


def output_items(response: Row) -> list[object]:
    if isinstance(items := response.get("output"), list):
        return items
    text = response.get("output_text") or replies.shown(response)
    return [{"role": "assistant", "content": text}] if text else []


def as_chat(place: Place, request: Row, prompts: Prompts, notes: Notes) -> Row:
    converters = prompts.converters(place)

    def is_left_out(item: object) -> bool:
        if not isinstance(item, dict):
            return False
        if (kind := item.get("type")) not in _ITEMS:
            what = f"an input item of type {quote(kind)}"
        elif kind == "reasoning" and not converters.has_reasoning(place, item):
            what = "a reasoning item with no text"
        else:
            return False
        notes.add(place, what, "It is no part of the prompt as played.")
        return True

    def part(value: object) -> object:
        if isinstance(value, dict):
            text = value.get("text")
            value = text if isinstance(text, str) else prompts.placeholder(place, value)
        return {"type": "input_text", "text": value}

    def item(value: object) -> object:
        if not isinstance(value, dict):
            return value
        name = "output" if value.get("type") in _RESULTS else "content"
        parts = value.get(name)
        return {**value, name: list(map(part, parts))} if isinstance(parts, list) else value

    items = input_items(place, request)
    effort = fields.inner(request, "reasoning").get("effort")
    prompt: Row = {
        "instructions": request.get("instructions"),
        "input": [item(each) for each in items if not is_left_out(each)],
        "tools": offered_tools(place, request, _is_function, notes),
        "reasoning": {"effort": effort} if effort else None,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }
    return converters.responses(place, prompt)


def _is_function(tool: Row) -> bool:
    return tool.get("type") in ("function", "custom")
