"""Which of a request's tools reach the prompt, in the Anthropic and the Responses API."""

from collections.abc import Callable

from unified_cache.traces import fields
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.notes import Notes
from unified_cache.traces.trace import Place


def offered_tools(
    place: Place, request: Row, is_function: Callable[[Row], bool], notes: Notes
) -> list[object]:
    """SGLang shows the model none if it may call none, and only the one that it must call."""
    choice = fields.inner(request, "tool_choice")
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
