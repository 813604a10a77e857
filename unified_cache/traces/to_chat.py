"""Turns requests of Anthropic's Messages API and of OpenAI's Responses API into chat requests.

SGLang's own code does the conversion, in `converters`. This module first takes out what that code
would refuse: an image becomes a placeholder, and a provider's built-in tool is left out.
"""

from collections.abc import Callable

from unified_cache.traces import fields
from unified_cache.traces.exchange import visible_text
from unified_cache.traces.fields import Row, decoded, inner, quote
from unified_cache.traces.prompts import Prompts
from unified_cache.traces.trace import Notes, Place

# The types of Anthropic block that SGLang has text for, by where the block stands.
_IN_SYSTEM = ("text",)
_IN_RESULT = ("text", "search_result")
_IN_USER = (*_IN_RESULT, "tool_use", "tool_result")
_IN_ASSISTANT = (*_IN_USER, "thinking")

# The types of Responses item that SGLang converts.
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ITEMS = (None, "message", "reasoning", "function_call", "custom_tool_call", *_RESULTS)


def from_anthropic(place: Place, request: Row, prompts: Prompts, notes: Notes) -> Row:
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
        "tools": _offered_tools(place, request, lambda tool: "input_schema" in tool, notes),
        "output_config": {"effort": inner(request, "output_config").get("effort")},
    }
    # Pass on only whether thinking is on: SGLang logs a warning for each request with a budget.
    if thinking := inner(request, "thinking").get("type"):
        prompt["thinking"] = {"type": "disabled" if thinking == "disabled" else "adaptive"}
    return converters.anthropic(place, prompt)


def from_responses(place: Place, request: Row, prompts: Prompts, notes: Notes) -> Row:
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
    effort = inner(request, "reasoning").get("effort")
    prompt: Row = {
        "instructions": request.get("instructions"),
        "input": [item(each) for each in items if not is_left_out(each)],
        "tools": _offered_tools(place, request, _is_function, notes),
        "reasoning": {"effort": effort} if effort else None,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }
    return converters.responses(place, prompt)


def _is_function(tool: Row) -> bool:
    return tool.get("type") in ("function", "custom")


def input_items(place: Place, request: Row) -> list[object]:
    """A Responses request's `input` as a list."""
    if isinstance(text := request.get("input"), str):
        return [{"role": "user", "content": text}]
    return [] if text is None else fields.listed(place, request, "input")


def output_items(response: Row) -> list[object]:
    """What a response adds to the input of a request that names it as `previous_response_id`."""
    if isinstance(items := response.get("output"), list):
        return items
    text = response.get("output_text") or visible_text(response)
    return [{"role": "assistant", "content": text}] if text else []


def _offered_tools(
    place: Place, request: Row, is_function: Callable[[Row], bool], notes: Notes
) -> list[object]:
    """The tools in the prompt: none if `tool_choice` is "none", and only one if it names one."""
    choice = inner(request, "tool_choice")
    if not request.get("tools") or "none" in (request.get("tool_choice"), choice.get("type")):
        return []
    offered: list[object] = []
    for tool in fields.listed(place, request, "tools"):
        if not isinstance(tool, dict):
            offered.append(tool)  # for SGLang to refuse
        elif not is_function(tool):
            kind = f"a tool of type {quote(tool.get('type'))}"
            notes.add(place, kind, "It is no part of the prompt as played.")
        elif choice.get("name") in (None, tool.get("name")):
            offered.append(tool)
    return offered
