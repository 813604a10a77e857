"""Logs of API requests, bare or wrapped, with or without responses."""

from collections.abc import Mapping
from functools import partial

from unified_cache.traces import anthropic, fields, replies, responses
from unified_cache.traces.chains import Chains, Items, Turn
from unified_cache.traces.exchange import Api, Exchange, exchange
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.source import Reading
from unified_cache.traces.timeline import Position
from unified_cache.traces.tokenized import Tokenized
from unified_cache.traces.trace import Place, Trace, TraceError

SCOPES = ("model", "cache_salt", "extra_key", "lora_path")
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


class RequestLog:
    def __init__(self, reading: Reading) -> None:
        self.chains = Chains()
        self._prompts, self._notes = reading.prompts, reading.notes
        self._requests = Tokenized(reading)
        self.timeline = self._requests.timeline

    def mark(self) -> Position:
        return self.timeline.mark()

    def add(self, place: Place, row: Row) -> None:
        self.take(place, exchange(place, row))

    def take(self, place: Place, found: Exchange) -> None:
        if found.api is Api.RESPONSES:
            names = (found.name,) if found.name else ()
            play = partial(self._continue, place, found)
            self.chains.add(Turn(names, found.parent, self.mark(), play))
        elif found.api is Api.TEXT and not found.request["input"]:
            self._notes.add(place, "a request with an empty input", "It was skipped.")
        else:
            self.play(place, found)

    def play(
        self,
        place: Place,
        found: Exchange,
        position: Position | None = None,
        stand_ins: Mapping[str, int] | None = None,
    ) -> int:
        """Returns the number in `timeline` of the request, which must hold its whole prompt.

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

    def finish(self, whole: Place) -> Trace | None:
        self.chains.finish()
        return self._requests.finish()

    def prompts_of(
        self, place: Place, found: Exchange, stand_ins: Mapping[str, int] | None = None
    ) -> list[list[int]]:
        """A completion request may have several."""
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
            as_chat = anthropic.as_chat if api is Api.ANTHROPIC else responses.as_chat
            request = as_chat(place, request, self._prompts, self._notes)
        return [self._prompts.chat(place, request, stand_ins)]

    def output_length(self, place: Place, found: Exchange, prompts: int = 1) -> int:
        request, around = found.request, found.around
        choices: object = next((each["choices"] for each in around if each.get("choices")), [])
        if not isinstance(choices, list):
            raise TraceError(place, f"choices must be a list, not {quote(choices)}.")
        for usage in [each.get("usage") for each in around] + around:
            for name in ("completion_tokens", "output_tokens"):
                if isinstance(usage, dict) and usage.get(name) is not None:
                    outputs = prompts * max(1, fields.whole(request.get("n")) or 1)
                    return fields.length(place, usage, name, least=0) // outputs
        texts = choices or [each["text"] for each in around[1:] if _is_text(each.get("text"))]
        if (text := replies.written(texts[0] if texts else found.response)) or texts:
            return len(self._prompts.encode(place, text))
        effect = "Each output is taken to have max_tokens, or else one token."
        self._notes.add(place, "no usage or response", effect)
        for name in LIMITS:
            if request.get(name) is not None and fields.whole(request[name]) != -1:
                return fields.length(place, request, name, least=0)
        return 1

    def _continue(
        self, place: Place, found: Exchange, history: Items | None, position: Position
    ) -> Items:
        if history is None:
            kind = "a previous_response_id that is not in the log"
            self._notes.add(place, kind, "The request is played without its earlier turns.")
        elif history and history[-1] is None:
            kind = "a previous_response_id whose output is not in the log"
            self._notes.add(place, kind, "The request is played without that reply.")
        items = responses.input_items(place, found.request)
        earlier = [item for item in history or () if item is not None]
        self.play(place, found.with_request(input=earlier + items), position)
        # None marks a reply that is missing.
        return items + (responses.output_items(found.response) or [None])


def _is_text(value: object) -> bool:
    """In the Responses API, `text` holds options."""
    return isinstance(value, str | list)
