"""SGLang's own conversion of Anthropic and Responses requests to chat, without a server.

Its converters are methods of its request handlers. The subclasses here hold only what those methods
read, as a server with `--reasoning-parser auto` would have it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING

from pydantic import ValidationError
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.parser import jinja_template_utils, template_detection
from sglang.srt.parser.reasoning_parser import ReasoningParser

from unified_cache.traces.fields import Row, objects
from unified_cache.traces.trace import Place, TraceError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Converters:
    """Converts requests for one tokenizer. Raises TraceError for one that SGLang refuses."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
        self._chat = _Chat(tokenizer, template)
        self._anthropic = _Anthropic(self._chat)
        self._format = jinja_template_utils.detect_jinja_template_content_format(template)

    @property
    def keeps_thinking(self) -> bool:
        return self._chat.keeps_thinking

    def anthropic(self, place: Place, request: Row) -> Row:
        with _refusals(place, "Anthropic"):
            parsed = AnthropicMessagesRequest(model="any", max_tokens=1, **request)
            return self._as_rendered(self._anthropic.as_chat(parsed))

    def responses(self, place: Place, request: Row) -> Row:
        with _refusals(place, "Responses"):
            return self._as_rendered(self._chat.as_chat(ResponsesRequest(**request)))

    def has_reasoning(self, place: Place, item: Row) -> bool:
        """Whether SGLang finds text in a reasoning item. Another provider's may be encrypted."""
        with _refusals(place, "Responses"):
            return self._chat.message_of(item) is not None

    def _as_rendered(self, request: ChatCompletionRequest) -> Row:
        """Make the changes that SGLang makes just before it applies the chat template.

        It joins text parts with spaces, and turns a final assistant message into a user's.
        """
        messages = [message.model_dump() for message in request.messages]
        for message in messages:
            parts = objects(message.get("content"))
            if parts and (self._format == "string" or message["role"] == "tool"):
                message["content"] = [each for part in parts for each in (" ", part)][1:]
        last = messages[-1] if messages else {}
        if last.get("role") == "assistant" and isinstance(last["content"], str):
            messages[-1] = {"role": "user", "content": last["content"]}
        return {
            "messages": messages,
            "tools": [tool.model_dump() for tool in request.tools or ()],
            "chat_template_kwargs": request.chat_template_kwargs,
            "reasoning_effort": request.reasoning_effort,
        }


class _Chat(OpenAIServingResponses):
    tool_call_parser = chat_encoding_spec = _encoding_adapter = None
    _uses_mistral_common_tokenizer = False

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
        forced, config = template_detection.detect_reasoning_pattern(template)
        parser = template_detection.detect_reasoning_parser(template, tokenizer, config, forced)
        self.reasoning_parser, self._reasoning_detector = parser, None
        if parser:
            with suppress(ValueError):  # a server also runs without a detector
                self._reasoning_detector = ReasoningParser(parser, tokenizer=tokenizer).detector
        self.template_manager = SimpleNamespace(reasoning_config=config)
        self.tokenizer_manager = SimpleNamespace(model_config=SimpleNamespace(is_multimodal=False))
        self.supports_inline_system = template_detection.detect_inline_system_support(template)
        self._has_field = jinja_template_utils.jinja_template_reads_reasoning_content(template)
        self.keeps_thinking: bool = self._has_field or self._reasoning_detector is not None

    def supports_native_reasoning_history(self) -> bool:
        return self._has_field

    def apply_reasoning_enabled(self, request: ChatCompletionRequest, enabled: bool) -> None:
        with suppress(ValueError):  # --tokenizer may be of a model that cannot switch reasoning
            super().apply_reasoning_enabled(request, enabled)

    def message_of(self, item: Row) -> object:
        return self._normalize_response_message_for_chat(item)

    def as_chat(self, request: ResponsesRequest) -> ChatCompletionRequest:
        return ChatCompletionRequest(
            messages=self._construct_input_messages(request),
            tools=self._response_tools_to_chat_tools(request) or None,
            reasoning_effort=request.reasoning.effort if request.reasoning else None,
            chat_template_kwargs=request.chat_template_kwargs,
        )


class _Anthropic(AnthropicServing):
    def as_chat(self, request: AnthropicMessagesRequest) -> ChatCompletionRequest:
        return self._convert_to_chat_completion_request(request)


@contextmanager
def _refusals(place: Place, api: str) -> Iterator[None]:
    refusal = f"SGLang refuses this {api} request"
    try:
        yield
    except ValidationError as error:
        # Pydantic reports an error for each member of a union. The deepest is the relevant one.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        path = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))
        raise TraceError(place, f"{refusal}: {path:.100}: {fault['msg']:.200}.") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise TraceError(place, f"{refusal}: {error!s:.200}") from None
