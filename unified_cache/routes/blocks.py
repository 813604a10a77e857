"""Finds where among a prompt's tokens the blocks that `cache_control` marks end.

It looks for each block's text in the decoded prompt, in order, so it needs to know no chat template
and renders nothing twice. A block without text of its own there, such as an image or a tool, ends
where the next text begins. In doubt it errs early: a checkpoint that is early loses some tokens,
and one that is late is never hit.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from unified_cache.names import MOST_BREAKPOINTS

# The fields of all three APIs that hold text or further blocks, in the order of a prompt.
_TEXTS = "instructions", "system", "messages", "input", "content", "text", "output"
_DEEPEST = 8
_PIECE = 512
# A token's text can depend on the tokens before it, since a character may span several.
_CONTEXT = 8
# Each text that a template has dropped or rewritten costs a search of the whole prompt.
_MOST_MISSING = 256


class Block(NamedTuple):
    text: str
    control: Mapping[str, Any] | None = None
    """Its `cache_control`."""
    is_partial: bool = False
    """Whether the block goes on after that text."""


class Tokenizer(Protocol):
    def decode(self, tokens: Sequence[int], /, **options: bool) -> str: ...


def blocks_of(body: Mapping[str, Any]) -> list[Block]:
    """A `cache_control` on a message, or on the whole request, marks its last block."""
    tools = given if isinstance(given := body.get("tools"), list) else []
    blocks = [_tool(tool) for tool in tools if isinstance(tool, dict)]
    _gather(body, blocks, _DEEPEST)
    return blocks


def _tool(tool: Mapping[str, Any]) -> Block:
    function = inner if isinstance(inner := tool.get("function"), dict) else tool
    return Block(str(function.get("name", "")), _control(tool) or _control(function), True)


def _control(part: Mapping[str, Any]) -> Mapping[str, Any] | None:
    control = part.get("cache_control")
    return control if isinstance(control, dict) and control else None


def _gather(part: object, blocks: list[Block], levels: int) -> None:
    if isinstance(part, str):
        blocks.append(Block(part))
    elif isinstance(part, list) and levels:
        for each in part:
            _gather(each, blocks, levels - 1)
    elif isinstance(part, dict) and levels:
        before = len(blocks)
        # Templates drop old reasoning, and a call's input is the client's own data.
        if part.get("type") not in ("reasoning", "tool_use"):
            for field in _TEXTS:
                _gather(part.get(field), blocks, levels - 1)
        control = _control(part)
        if part.get("tool_calls") or (len(blocks) == before and (control or "type" in part)):
            blocks.append(Block("", is_partial=True))
        if control:
            blocks[-1] = blocks[-1]._replace(control=control)


def _plain(text: str) -> str:
    """Templates trim and add white space, and a character cut in two decodes to a stand-in."""
    return "".join(text.split()).replace("\ufffd", "")


class _Prompt:
    def __init__(self, tokens: Sequence[int], tokenizer: Tokenizer) -> None:
        self._tokens, self._tokenizer = tokens, tokenizer
        pieces = [self._piece(start, start + _PIECE) for start in range(0, len(tokens), _PIECE)]
        self._offsets = list(accumulate(map(len, pieces), initial=0))
        self.text = "".join(pieces)

    def _piece(self, start: int, end: int) -> str:
        first = max(start - _CONTEXT, 0)
        return self._decode(first, end)[len(self._decode(first, start)) :]

    def _decode(self, start: int, end: int) -> str:
        return _plain(
            self._tokenizer.decode(list(self._tokens[start:end]), skip_special_tokens=False)
        )

    def tokens_before(self, end: int) -> int:
        """How many come before the token with the last character up to `end`. That one is left
        out, since it may merge with whatever follows it in another prompt.
        """
        number = max(bisect_left(self._offsets, end) - 1, 0)
        start, wanted = number * _PIECE, end - self._offsets[number]
        ends = range(start + 1, min(start + _PIECE, len(self._tokens)) + 1)
        return start + bisect_left(ends, wanted, key=lambda end: len(self._piece(start, end)))


def find_breakpoints(
    blocks: Sequence[Block], tokens: Sequence[int], tokenizer: Tokenizer
) -> list[int]:
    """As numbers of tokens. One more than is allowed tells the scheduler that some are left out."""
    prompt = _Prompt(tokens, tokenizer)
    ends = sorted(set(_marked_ends(blocks, prompt.text)) - {0})
    del ends[1:-MOST_BREAKPOINTS]
    return sorted({prompt.tokens_before(end) for end in ends} - {0})


def _marked_ends(blocks: Sequence[Block], prompt: str) -> Iterator[int]:
    """`is_open` says that a marked block has begun, whose end is yet to be found."""
    cursor, missing, is_open = 0, 0, False
    for block in blocks:
        text = _plain(block.text)
        at = prompt.find(text, cursor) if text else -1
        if at < 0 and text:  # some templates write a tool's result as JSON
            quoted = _plain(json.dumps(block.text, ensure_ascii=False)[1:-1])
            if quoted != text and (at := prompt.find(quoted, cursor)) >= 0:
                text = quoted
        if at >= 0:
            if is_open:
                yield at
            cursor, is_open = at + len(text), False
        elif text:
            if (missing := missing + 1) > _MOST_MISSING:
                return
            at = prompt.find(text)  # a template may put the system prompt before the tools
        elif is_open and block.is_partial and not block.control:
            yield cursor  # the next text is past this block too
            is_open = False
        if block.control and (at < 0 or block.is_partial):
            is_open = True
        elif block.control:
            yield at + len(text)
