"""The tokens of an OpenAI-style request, by a Hugging Face tokenizer and its chat template."""

import inspect
import json
from contextlib import suppress
from typing import TYPE_CHECKING

import xxhash

from unified_cache.traces import fields
from unified_cache.traces.fields import Row, quote
from unified_cache.traces.trace import Place, TraceError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOKEN_IDS = range(1 << 32)


class Prompts:
    def __init__(self, tokenizer: str | None) -> None:
        self._name = tokenizer
        self._loaded: PreTrainedTokenizerBase | None = None
        self.first_media: Place | None = None
        """The first request with an image or the like, whose tokens cannot be known."""

    def of(self, place: Place, request: Row) -> list[list[int]]:
        """A completion request may have several prompts."""
        if request.get("messages") is not None:
            return [self._chat(place, request)]
        prompt = request["prompt"]
        if (
            isinstance(prompt, list)
            and all(isinstance(each, str | list) for each in prompt)
            and any(fields.whole(each) is None for each in prompt)  # or they are ids in quotes
        ):
            return [self._completion(place, each) for each in prompt]
        return [self._completion(place, prompt)]

    def encode(self, place: Place, text: str, special: bool = False) -> list[int]:
        if len(text) > fields.LONGEST_TEXT:
            raise TraceError(place, f"a text is longer than {fields.LONGEST_TEXT} characters.")
        text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
        return self._tokenizer(place).encode(text, add_special_tokens=special, verbose=False)

    def _completion(self, place: Place, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(place, prompt, special=True)
        if isinstance(prompt, list):
            if len(prompt) > fields.LONGEST_TEXT:
                raise TraceError(place, f"the prompt has over {fields.LONGEST_TEXT} tokens.")
            ids = [each for each in map(fields.whole, prompt) if each is not None]
            if len(ids) == len(prompt) and all(each in _TOKEN_IDS for each in ids):
                return ids
        raise TraceError(place, f"prompt must be text or token ids, not {quote(prompt)}.")

    def _chat(self, place: Place, request: Row) -> list[int]:
        messages = decoded(request["messages"])
        if not isinstance(messages, list) or not messages:
            raise TraceError(place, f"messages must be a list of messages, not {quote(messages)}.")
        messages = [self._message(place, message) for message in messages]
        tokenizer = self._tokenizer(place)
        if not tokenizer.chat_template:
            raise TraceError(place, f"the tokenizer {self._name} has no chat template.")
        # A log may set the template's variables, but not the template or how it is run.
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters
        given = request.get("chat_template_kwargs")
        variables = {
            name: value
            for name, value in (given.items() if isinstance(given, dict) else ())
            if name not in reserved
        }
        if request.get("reasoning_effort"):
            variables.setdefault("reasoning_effort", request["reasoning_effort"])
        continues = request.get("continue_final_message") is True
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=request.get("tools") or None,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            raise TraceError(place, f"the chat template refuses it: {error!s:.200}") from None
        return self.encode(place, text)

    def _message(self, place: Place, message: object) -> Row:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise TraceError(
                place, f"a message must be an object with a role, not {quote(message)}."
            )
        message = {name: value for name, value in message.items() if value is not None}
        content = message.get("content", "")
        parts = content if isinstance(content, list) else [content]
        message["content"] = "".join(self._text(place, part) for part in parts)
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            # Templates expect an object where the API has a string.
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                function["arguments"] = decoded(function.get("arguments", {}))
        return message

    def _text(self, place: Place, part: object) -> str:
        if isinstance(part, str):
            return part
        if not isinstance(part, dict):
            raise TraceError(place, f"content must be text or a list of parts, not {quote(part)}.")
        if isinstance(part.get("text"), str):
            return part["text"]
        self.first_media = self.first_media or place
        return xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())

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


def decoded(value: object) -> object:
    """Loggers often keep JSON in a string."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(value)
    return value
