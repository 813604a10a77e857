"""The tokens of a prompt, by a Hugging Face tokenizer and its chat template."""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import xxhash

from unified_cache.traces import fields
from unified_cache.traces.fields import Row, decoded, quote, refuse_if_cut
from unified_cache.traces.trace import Notes, Place, TraceError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from unified_cache.traces.converters import Converters

_TOKEN_IDS = range(1 << 32)
_MEDIA = ("image", "audio", "video")
_STAND_IN = re.compile(r"(<reply [0-9a-f]{16}>)")
# A message's other fields get a warning if the chat template does not mention them.
_OF_ANY_MESSAGE = (
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("id", "phase", "status", "type", "annotations", "cache_control"),
)


def stand_in(*seeds: object) -> str:
    """A marker for a reply that the log lacks. `Prompts.chat` expands it to the reply's length."""
    return f"<reply {xxhash.xxh3_64_hexdigest(ascii(seeds).encode())}>"


class Prompts:
    """Tokenizes prompts. The tokenizer is loaded only when a request has text."""

    def __init__(self, tokenizer: str | None, notes: Notes) -> None:
        self._name, self._notes = tokenizer, notes
        self._loaded: PreTrainedTokenizerBase | None = None
        self._converters: Converters | None = None

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._name)

    def completions(self, place: Place, prompt: object) -> list[list[int]]:
        """The `prompt` of a completion request: text, token ids, or a list of either."""
        if (
            isinstance(prompt, list)
            and all(isinstance(each, str | list) for each in prompt)
            and any(fields.integer(each) is None for each in prompt)  # or they are ids in quotes
        ):
            return [self.completion(place, each) for each in prompt]
        return [self.completion(place, prompt)]

    def completion(self, place: Place, prompt: object) -> list[int]:
        refuse_if_cut(place, prompt)
        if isinstance(prompt, str):
            return self.encode(place, prompt, special=True)
        if isinstance(prompt, list):
            _check_length(place, len(prompt))
            ids = prompt
            if not set(map(type, ids)) <= {int}:
                ids = [each for each in map(fields.integer, prompt) if each is not None]
            ends = min(ids, default=0), max(ids, default=0)
            if len(ids) == len(prompt) and all(each in _TOKEN_IDS for each in ends):
                return ids
        raise TraceError(place, f"prompt must be text or token ids, not {quote(prompt)}.")

    def encode(self, place: Place, text: str, special: bool = False) -> list[int]:
        if len(text) > fields.LONGEST_TEXT:
            raise TraceError(place, f"a text is longer than {fields.LONGEST_TEXT} characters.")
        text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
        return self._tokenizer(place).encode(text, add_special_tokens=special, verbose=False)

    def chat(
        self, place: Place, request: Row, stand_ins: Mapping[str, int] | None = None
    ) -> list[int]:
        """Tokenize a chat request. `stand_ins` gives the length of each `stand_in` in it."""
        text = self._rendered(place, request)
        if not stand_ins:
            return self.encode(place, text)
        tokens: list[int] = []
        for piece in _STAND_IN.split(text):
            if piece in stand_ins:
                _check_length(place, len(tokens) + stand_ins[piece])
                tokens += [xxhash.xxh32_intdigest(piece.encode())] * stand_ins[piece]
            else:
                tokens += self.encode(place, piece)
        return tokens

    def converters(self, place: Place) -> "Converters":
        if self._converters is None:
            template = self._template(place)
            # SGLang's imports take seconds, warn about a missing GPU, and may print.
            with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
                from unified_cache.traces.converters import Converters
            self._converters = Converters(self._tokenizer(place), template)
        return self._converters

    def placeholder(self, place: Place, part: Row) -> str:
        """Text for a part with unknown tokens, such as an image. Equal parts get equal text."""
        kind = part.get("type")
        if isinstance(kind, str) and any(word in kind for word in _MEDIA):
            self._notes.add(place, "images and other media", "They count as a few tokens each.")
        else:
            self._notes.add(place, f"content of type {quote(kind)}", "It counts as a few tokens.")
        # Clients move cache_control to the newest turn, so it must not change the text.
        part = {name: value for name, value in part.items() if name != "cache_control"}
        return xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())

    def _rendered(self, place: Place, request: Row) -> str:
        messages = decoded(request["messages"])
        if not isinstance(messages, list) or not messages:
            raise TraceError(place, f"messages must be a list of messages, not {quote(messages)}.")
        messages = [self._message(place, message) for message in messages]
        template, tokenizer = self._template(place), self._tokenizer(place)
        for name in dict.fromkeys(name for each in messages for name in each if each[name]):
            if name not in _OF_ANY_MESSAGE and name not in template:
                kind = f"a message with {quote(name)}"
                self._notes.add(place, kind, "The chat template leaves that out.")
        # A log may set the template's variables, but not the template or how it is run.
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters
        variables = {}
        for name, value in fields.inner(request, "chat_template_kwargs").items():
            if name in reserved:
                self._notes.add(place, f"{name} in chat_template_kwargs", "It was ignored.")
            else:
                variables[name] = value
        if request.get("reasoning_effort"):
            variables.setdefault("reasoning_effort", request["reasoning_effort"])
        continues = request.get("continue_final_message") is True
        try:
            return tokenizer.apply_chat_template(
                messages,
                tools=request.get("tools") or None,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            raise TraceError(place, f"the chat template refuses it: {error!s:.200}") from None

    def _message(self, place: Place, message: object) -> Row:
        """A message as chat templates expect it, with its content as one string."""
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise TraceError(
                place, f"a message must be an object with a role, not {quote(message)}."
            )
        message = {name: value for name, value in message.items() if value is not None}
        content = message.get("content", "")
        parts = content if isinstance(content, list) else [content]
        message["content"] = "".join(self._text(place, part) for part in parts)
        for call in fields.objects(message.get("tool_calls")):
            # Templates expect an object where the API has a string.
            if isinstance(function := call.get("function"), dict):
                function["arguments"] = decoded(function.get("arguments", {}))
        return message

    def _text(self, place: Place, part: object) -> str:
        if isinstance(part, dict):
            part = (
                part["text"] if isinstance(part.get("text"), str) else self.placeholder(place, part)
            )
        if not isinstance(part, str):
            raise TraceError(place, f"content must be text or a list of parts, not {quote(part)}.")
        refuse_if_cut(place, part)  # the requests may have been taken out of SGLang's log
        return part

    def _template(self, place: Place) -> str:
        if not (template := self._tokenizer(place).chat_template):
            raise TraceError(place, f"the tokenizer {self._name} has no chat template.")
        return template if isinstance(template, str) else "".join(template.values())

    def _tokenizer(self, place: Place) -> "PreTrainedTokenizerBase":
        if not self._name:
            raise TraceError(place, "this request has text. Give --tokenizer NAME_OR_FOLDER.")
        if self._loaded is None:
            from transformers import AutoTokenizer

            try:
                self._loaded = AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
            except Exception as error:  # each kind of tokenizer fails in its own way
                cause = str(error).strip().partition("\n")[0]
                raise TraceError(Place(self._name), f"cannot load a tokenizer: {cause}") from None
        return self._loaded


def _check_length(place: Place, tokens: int) -> None:
    if tokens > fields.LONGEST_TEXT:
        raise TraceError(place, f"the prompt has over {fields.LONGEST_TEXT} tokens.")
