"""Anthropic's Messages API. Blocks that SGLang has no text for become placeholders."""

from unified_cache.traces.fields import Row, decoded, inner
from unified_cache.traces.notes import Notes
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.tool_choice import offered_tools
from unified_cache.traces.trace import Place

_IN_SYSTEM = ("text",)
_IN_RESULT = ("text", "search_result")
_IN_USER = (*_IN_RESULT, "tool_use", "tool_result")
_IN_ASSISTANT = (*_IN_USER, "thinking")


def as_chat(place: Place, request: Row, prompts: Prompts, notes: Notes) -> Row:
    converters = prompts.converters(place)

    def content(blocks: object, known: tuple[str, ...]) -> object:
        if not isinstance(blocks, list):
            return blocks
        return [block(each, known) for each in blocks if not is_left_out(each)]

    def is_left_out(block: object) -> bool:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "thinking" and not converters.keeps_thinking:
            notes.add(place, "a thinking block", "SGLang leaves it out with this chat template.")
            return True
        return False

    def block(value: object, known: tuple[str, ...]) -> object:
        if not isinstance(value, dict):
            return value
        if value.get("type") not in known:
            return {"type": "text", "text": prompts.placeholder(place, value)}
        if value["type"] == "tool_result":
            return {**value, "content": content(value.get("content"), _IN_RESULT)}
        return value

    def message(value: object) -> object:
        if not isinstance(value, dict):
            return value
        role = value.get("role")
        known = _IN_ASSISTANT if role == "assistant" else _IN_USER if role == "user" else _IN_SYSTEM
        return {**value, "content": content(value.get("content"), known)}

    messages = decoded(request["messages"])
    prompt: Row = {
        "system": content(request.get("system"), _IN_SYSTEM),
        "messages": list(map(message, messages)) if isinstance(messages, list) else messages,
        "tools": offered_tools(place, request, lambda tool: "input_schema" in tool, notes),
        "output_config": {"effort": inner(request, "output_config").get("effort")},
    }
    # Only whether it is on: SGLang would log a warning about the budget of every request.
    if thinking := inner(request, "thinking").get("type"):
        prompt["thinking"] = {"type": "disabled" if thinking == "disabled" else "adaptive"}
    return converters.anthropic(place, prompt)
