"""Where a marked block ends among the tokens, whatever the API, the template and the tokenizer."""

import json
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci
from tokenizers import ByteLevelBPETokenizer

from unified_cache.routes.blocks import blocks_of, find_breakpoints

register_cpu_ci(est_time=1, suite="unit")
pytestmark = pytest.mark.without_sglang

MARK = {"cache_control": {"type": "ephemeral"}}
MANUAL = "Answer briefly, and name your source. " * 150
POEM = "床前明月光。🌙 Schön! " * 90
TOOLS = [{"name": "look", "description": "Say hi\nand look"}, {"name": "write"}]


@pytest.fixture(scope="module")
def tokenizer():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([MANUAL], vocab_size=300, show_progress=False)
    return bpe


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*content, **more):
    return {"role": "user", "content": list(content), **more}


# A body, and its prompt. A bar stands where a checkpoint is due.
CASES = {
    "a system prompt that repeats itself": (
        {"system": [text(MANUAL, **MARK), text(MANUAL)], "messages": [user(text("hi"))]},
        f"<s>{MANUAL.strip()}|\n{MANUAL}<u>hi<a>",
    ),
    "characters of several tokens": (
        {"messages": [user(text(POEM, **MARK), text(POEM + "x", **MARK), text("y"))]},
        f"<u>{POEM.strip()}| {POEM}x|y<a>",
    ),
    "the same words twice": (
        {"messages": [user(text("go on")), {"content": "so"}, user(text("go on"), **MARK)]},
        "<u>go on<a>so<u>go on|<a>",
    ),
    "the whole request": (
        {"instructions": "be kind", "input": "why?", "text": {"format": {}}, **MARK},
        "<s>be kind<u>why?|<a>",
    ),
    "tools before the system prompt": (
        {"tools": [TOOLS[0], TOOLS[1] | MARK], "system": "be kind", "messages": [user(text("hi"))]},
        f"<s>{json.dumps(TOOLS)}#|be kind<u>hi<a>",
    ),
    "tools after it": (
        {
            "tools": [{"function": TOOLS[0]}, {"function": TOOLS[1], **MARK}],
            "messages": [{"role": "system", "content": [text("be kind", **MARK)]}, user("hi")],
        },
        f"<s>be kind|{json.dumps(TOOLS)}<u>|hi<a>",
    ),
    "an image, a call and its result": (
        {
            "messages": [
                user({"type": "image", **MARK}, text("what?")),
                {"content": [{"type": "tool_use", "input": {"text": "42", **MARK}}]},
                user({"type": "tool_result", "content": [text("42!")], **MARK}, text("so?")),
            ]
        },
        "<u><image>|what?<a>look(42)<t>42!|<u>so?<a>",
    ),
    "text that the template drops or rewrites": (
        {"messages": [{"content": "<think>hm</think>ok"}, user(text("a<b", **MARK), text("then"))]},
        "<a>ok<u>a&lt;b#|then<a>",
    ),
    "a result that the template writes as JSON": (
        {"messages": [{"role": "tool", "content": 'say "é"\nnow', **MARK}]},
        '<t>"say \\"é\\"\\nnow|"<a>',
    ),
    "an image that is not marked, after one that is": (
        {
            "messages": [
                user(text("see"), {"type": "image", **MARK}, {"type": "image"}, text("so?"))
            ]
        },
        "<u>see|<image><image>so?<a>",
    ),
    "a message that ends in an image": (
        {"messages": [user(text("see"), {"type": "image"}, **MARK), user(text("so?"))]},
        "<u>see<image><u>|so?<a>",
    ),
    "no mark": ({"messages": [user(text("cache_control"))], "tools": 5}, "<u>cache_control<a>"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_before_the_blocks_last_token(tokenizer, case):
    body, marked = CASES[case]
    encoded = tokenizer.encode(marked.replace("|", ""))
    ends = [at - count for count, at in enumerate(i for i, c in enumerate(marked) if c == "|")]
    last_tokens = [max(n for n, span in enumerate(encoded.offsets) if span[0] < e) for e in ends]
    assert find_breakpoints(blocks_of(body), encoded.ids, tokenizer) == last_tokens


def test_a_body_of_many_marks_or_texts_that_are_missing_costs_few_searches(tokenizer):
    tokens = tokenizer.encode(MANUAL).ids
    marks = {"messages": [user(text("source", **MARK))] * 150}
    first, *last = find_breakpoints(blocks_of(marks), tokens, tokenizer)
    assert len(last) == 4 and first < len(tokens) / 100 and last[0] > len(tokens) * 0.95
    missing = {"messages": [*[user("nowhere")] * 300, user(text("source", **MARK))]}
    assert find_breakpoints(blocks_of(missing), tokens, tokenizer) == []


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
