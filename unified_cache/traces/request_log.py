"""Turns logged API requests into tokenized requests. Several formats build on it.

Most requests hold their whole prompt, and are tokenized at once. One that holds only its new turn,
as with `previous_response_id`, waits in `Chains` until its earlier turns have been read.
"""

import json
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

from unified_cache.traces import fields, to_chat
from unified_cache.traces.exchange import Api, Exchange, generated_text
from unified_cache.traces.fields import quote
from unified_cache.traces.formats import Reading
from unified_cache.traces.timeline import Position, TokenizedRequests
from unified_cache.traces.trace import Place, Trace, TraceError

Items = list[object]
"""The messages of a conversation, or the input items of the Responses API."""

SCOPES = ("model", "cache_salt", "extra_key", "lora_path")
"""Requests that differ in one of these fields share no cache."""
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_CONTENT = (
    *("messages", "prompt", "input", "system", "instructions", "tools", "functions"),
    *("documents", "suffix", "input_ids", "conversation", "previous_response_id", "chat_template"),
    *("instruction", "system_prompt", "history", "contents"),
)
"""Fields that are part of the prompt in one API or another."""
_READ = {
    Api.CHAT: ("messages", "tools"),
    Api.COMPLETIONS: ("prompt",),
    Api.ANTHROPIC: ("messages", "system", "tools"),
    Api.RESPONSES: ("input", "instructions", "tools", "previous_response_id"),
    Api.TEXT: ("input",),
}
"""The fields of `_CONTENT` that are read for each API. The others get a warning."""


class ChainedTurn(NamedTuple):
    """A request that may continue another, its `parent`."""

    names: tuple[Hashable, ...]
    """What a later turn may give as its parent."""
    parent: Hashable
    position: Position
    complete: Callable[[Items | None, Position], Items]
    """Adds the request, given the earlier items or None if the log lacks them. Returns its own."""


class _Resolved(NamedTuple):
    parent: "_Resolved | None"
    items: tuple[str, ...]
    position: Position


class Chains:
    """Gives each turn the items of the turns before it, in whatever order they are read.

    Say that C continues B, B continues A, and the log has C, A, B. C waits, and A is completed at
    once. B is completed with the items of A, and then C with those of A and B.
    """

    def __init__(self) -> None:
        self._resolved: dict[Hashable, _Resolved] = {}
        self._waiting: dict[Hashable, list[ChainedTurn]] = {}

    def add(self, turn: ChainedTurn) -> None:
        if turn.parent is None or turn.parent in self._resolved:
            self._resolve([turn])
        else:
            self._waiting.setdefault(turn.parent, []).append(turn)

    def finish(self) -> None:
        """Complete the turns whose parent never came, each before those that wait for it."""
        names = {name for turns in self._waiting.values() for turn in turns for name in turn.names}
        for parent in sorted(self._waiting, key=lambda parent: parent in names):
            self._resolve(self._waiting.pop(parent, []))

    def _resolve(self, ready: list[ChainedTurn]) -> None:
        for turn in ready:  # grows as waiting turns are freed
            parent = self._resolved.get(turn.parent)
            position = max(turn.position, parent.position) if parent else turn.position
            is_known = parent is not None or turn.parent is None
            added = turn.complete(_history(parent) if is_known else None, position)
            for name in turn.names:
                # Clients that send the whole history repeat most items. Each is kept once.
                items = tuple(sys.intern(json.dumps(item)) for item in added)
                self._resolved[name] = _Resolved(parent, items, position)
                ready += self._waiting.pop(name, [])


def _history(turn: _Resolved | None) -> Items:
    items: list[str] = []
    while turn:
        items += reversed(turn.items)
        turn = turn.parent
    return [json.loads(item) for item in reversed(items)]


class RequestLog:
    """Collects the requests of any of the APIs in `exchange.Api`."""

    def __init__(self, reading: Reading) -> None:
        self.chains = Chains()
        self._prompts, self._notes = reading.prompts, reading.notes
        self._requests = TokenizedRequests(reading.block_size, reading.notes)
        self.timeline = self._requests.timeline

    def add(self, place: Place, found: Exchange) -> None:
        if found.api is Api.RESPONSES:
            names = (found.name,) if found.name else ()
            complete = partial(self._continue, place, found)
            self.chains.add(ChainedTurn(names, found.parent, self.timeline.mark(), complete))
        elif found.api is Api.TEXT and not found.request["input"]:
            self._notes.add(place, "a request with an empty input", "It was skipped.")
        else:
            self.add_complete(place, found)

    def add_complete(
        self,
        place: Place,
        found: Exchange,
        position: Position | None = None,
        stand_ins: Mapping[str, int] | None = None,
    ) -> int:
        """Add a request that holds its whole prompt, and return its number in `timeline`.

        For `stand_ins`, see `Prompts.chat`.
        """
        prompts = self.prompts_of(place, found, stand_ins)
        output = self.output_length(place, found, len(prompts))
        scope = tuple(str(found.request.get(name) or "") for name in SCOPES)
        time = found.time(place)
        for prompt in prompts:
            arrival = self._requests.arrival(place, time, prompt, output, scope)
            self.timeline.add(arrival, position)
        self._requests.check_length(place, sum(map(len, prompts)), found.prompt_length)
        return len(self.timeline.times) - 1

    def finish(self) -> Trace | None:
        self.chains.finish()
        return self._requests.finish()

    def prompts_of(
        self, place: Place, found: Exchange, stand_ins: Mapping[str, int] | None = None
    ) -> list[list[int]]:
        """The tokens of each prompt in the request. Only a completion request can have several."""
        api, request = found.api, found.request
        for name in _CONTENT:
            if request.get(name) and name not in _READ[api]:
                self._notes.add(
                    place, f"the field {name}", "It is no part of the prompt as played."
                )
        if api is Api.COMPLETIONS:
            return self._prompts.completions(place, request["prompt"])
        if api is Api.TEXT:
            return [self._prompts.completion(place, request["input"])]
        if api is not Api.CHAT:
            as_chat = to_chat.from_anthropic if api is Api.ANTHROPIC else to_chat.from_responses
            request = as_chat(place, request, self._prompts, self._notes)
        return [self._prompts.chat(place, request, stand_ins)]

    def output_length(self, place: Place, found: Exchange, prompts: int = 1) -> int:
        """The tokens in one output: by the usage, or else the reply's text, or else the limit."""
        request, around = found.request, found.around
        choices: object = next((each["choices"] for each in around if each.get("choices")), [])
        if not isinstance(choices, list):
            raise TraceError(place, f"choices must be a list, not {quote(choices)}.")
        for usage in [each.get("usage") for each in around] + around:
            for name in ("completion_tokens", "output_tokens"):
                if isinstance(usage, dict) and usage.get(name) is not None:
                    outputs = prompts * max(1, fields.integer(request.get("n")) or 1)
                    return fields.length(place, usage, name, least=0) // outputs
        texts = choices or [each["text"] for each in around[1:] if _is_text(each.get("text"))]
        if (text := generated_text(texts[0] if texts else found.response)) or texts:
            return len(self._prompts.encode(place, text))
        effect = "Each output is taken to have max_tokens, or else one token."
        self._notes.add(place, "no usage or response", effect)
        for name in LIMITS:
            if request.get(name) is not None and fields.integer(request[name]) != -1:
                return fields.length(place, request, name, least=0)
        return 1

    def _continue(
        self, place: Place, found: Exchange, history: Items | None, position: Position
    ) -> Items:
        """Complete a request of the Responses API: see `ChainedTurn.complete`."""
        if history is None:
            kind = "a previous_response_id that is not in the log"
            self._notes.add(place, kind, "The request is played without its earlier turns.")
        elif history and history[-1] is None:
            kind = "a previous_response_id whose output is not in the log"
            self._notes.add(place, kind, "The request is played without that reply.")
        items = to_chat.input_items(place, found.request)
        earlier = [item for item in history or () if item is not None]
        self.add_complete(place, found.with_request(input=earlier + items), position)
        # None marks a reply that is missing.
        return items + (to_chat.output_items(found.response) or [None])


def _is_text(value: object) -> bool:
    """In the Responses API, `text` holds options."""
    return isinstance(value, str | list)
