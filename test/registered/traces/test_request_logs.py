"""Logs of OpenAI-style requests as traces."""

import json
import re
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci
from transformers import ByT5Tokenizer

from support.inputs.logs import as_events
from support.inputs.traces import as_played, write_trace
from unified_cache.traces import fields
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import MOST_KINDS, TraceError
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang

TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'cat' %}{{ raise_exception('no cats') }}{% endif %}"
    "<{{ m.role[0] }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)
REPLY = {"role": "assistant", "content": "Hello."}
FIRST = [{"role": "user", "content": "Good day to you"}]
CHATS = [{"messages": FIRST}, {"messages": [*FIRST, REPLY, {"role": "user", "content": "Bye"}]}]
USAGE = {"usage": {"completion_tokens": 6}}
CHUNKS = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("Hel", "lo.")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A token for each byte."""
    folder, by_byte = tmp_path_factory.mktemp("tokenizer"), ByT5Tokenizer(extra_ids=0)
    by_byte.chat_template = TEMPLATE
    by_byte.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def read(tmp_path, tokenizer):
    return lambda *rows: read_trace(write_trace(tmp_path, rows), 4, tokenizer=tokenizer)


def lengths(trace):
    return [(record.input_length, record.output_length) for record in trace.records]


def test_a_chat_shares_its_earlier_turns(read):
    trace = read(*({**chat, **USAGE} for chat in CHATS))
    assert lengths(trace) == [(len("<u>Good day to you<a>"), 6), (21 + len("Hello.<u>Bye<a>"), 6)]
    assert (Workload(trace, "output").ceilings(1), trace.warnings) == ([0, 26], [])


def in_parts(message):
    return {**message, "content": [{"type": "text", "text": each} for each in message["content"]]}


FORMS = {
    "max_tokens": lambda chat: {**chat, "max_tokens": "6"},
    "batch": lambda chat: {"custom_id": "a", "body": {**chat, "max_completion_tokens": 6}},
    "batch with params": lambda chat: {"custom_id": "a", "params": {**chat, "max_tokens": 6}},
    "batch with results": lambda chat: {"body": chat, "response": {"body": USAGE}},
    "pair": lambda chat: {"request": {**chat, "max_tokens": 99}, "response": USAGE},
    "strings": lambda chat: {"request_body": json.dumps(chat), "response_body": json.dumps(USAGE)},
    "http": lambda chat: {"request": {"body": chat}, "response": {"body": json.dumps(USAGE)}},
    "flat": lambda chat: {**chat, "completion_tokens": 6},
    "choices": lambda chat: {"request": chat, "response": {"choices": [{"message": REPLY}]}},
    "reply as text": lambda chat: {"input": chat, "output": "Hello."},
    "two samples": lambda chat: {**chat, "n": 2, "usage": {"completion_tokens": 12}},
    "chunks": lambda chat: {"request": chat, "response": CHUNKS},
    "events": lambda chat: {"request": chat, "response": as_events(CHUNKS)},
    "events in a body": lambda chat: {"body": chat, "response": {"body": as_events(CHUNKS)}},
    "events with usage": lambda chat: {"body": chat, "output": as_events([CHUNKS[0], USAGE])},
    "parts": lambda chat: {"messages": list(map(in_parts, chat["messages"])), **USAGE},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(read, form):
    clean = read(*({**chat, **USAGE} for chat in CHATS))
    assert as_played(read(*map(FORMS[form], CHATS))) == as_played(clean)


def test_times_order_a_log_if_every_request_has_one(read):
    late, early = (
        {**chat, "response": {"created": 9 - at, **USAGE}} for at, chat in enumerate(CHATS)
    )
    assert lengths(read(late, early)) == [(36, 6), (21, 6)]
    trace = read(late, early, CHATS[0])
    assert lengths(trace) == [(21, 6), (36, 6), (21, 1)]
    assert "line 3: no usage or response (1 such in all)" in trace.warnings[0]
    assert "played in the order of the file" in trace.warnings[1]


def test_completions(read, tmp_path):
    trace = read({"prompt": "abc\ud800"}, {"prompt": ["ab", "abc"]}, {"prompt": [[1], [1, 2]]})
    assert [length for length, _ in lengths(trace)] == [5, 3, 4, 1, 2]  # text gains an end token
    assert lengths(read_trace(write_trace(tmp_path, [{"prompt": [5, 6], **USAGE}]))) == [(2, 6)]


def test_token_ids_in_quotes_are_not_text(read):
    trace = read({"prompt": [5, 6, 7]}, {"prompt": ["5", "6", "7"]})
    assert Workload(trace).ceilings(1) == [0, 2]


def test_tools_and_variables_reach_the_template_but_cannot_replace_it(read):
    call = {"function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    request = {
        "messages": [{"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "weather"}}],
        "chat_template_kwargs": {"mood": "calm", "chat_template": "x"},
    }
    assert lengths(read(request)) == [(len("calmweather<a>Oslo<a>"), 1)]


@pytest.mark.parametrize("name", ["model", "cache_salt"])
def test_what_keeps_prompts_apart(read, name):
    assert Workload(read(*({**CHATS[0], name: each} for each in "aba"))).ceilings(1) == [0, 0, 20]


def test_images_differ_by_content(read):
    images = ([{"type": "image_url", "image_url": {"url": url}}] for url in "aba")
    trace = read(*({"messages": [{"role": "user", "content": each}], **USAGE} for each in images))
    assert Workload(trace).ceilings(8) == [0, 0, 16]
    assert "line 1: images and other media" in trace.warnings[0]


def says(*parts, **more):
    return {"messages": [{"role": "user", "content": list(parts), **more}]}


UNREAD = {
    'content of type "file"': says({"type": "file", "file": {"file_id": "a"}}),
    "content of type null": says({"words": "Hi"}, {"words": "there"}),
    'a message with "parts"': says(parts=["Hi"]),
    "the field functions": {**CHATS[0], "functions": [{"name": "f"}]},
    "the field system": {"system": "Be brief.", "messages": [{"role": "tool", "content": "3"}]},
    "the field suffix": {"prompt": "def f(", "suffix": "return 1"},
    "chat_template in chat_template_kwargs": {
        **CHATS[0],
        "chat_template_kwargs": {"chat_template": "x"},
    },
    "a prompt that is over 10% off the log's own count": {**CHATS[0], "prompt_tokens": 900},
}


@pytest.mark.parametrize("kind", UNREAD)
def test_what_is_not_read_is_counted(read, kind):
    rows = [CHATS[0], UNREAD[kind], CHATS[1], UNREAD[kind]]
    (warning,) = read(*({**row, **USAGE} for row in rows)).warnings
    assert f"line 2: {kind} (2 such in all). " in warning


def test_a_log_cannot_make_up_warnings_without_end(read):
    trace = read({**says(*({"type": f"kind {number}"} for number in range(500))), **USAGE})
    assert len(trace.warnings) == MOST_KINDS + 1
    assert "further kinds of content" in trace.warnings[-1]


BAD = {
    "no request with messages or a prompt": {"body": {"input": "embed me"}},
    "there is no request with": {"url": "/v1/embeddings", "body": {"model": "m", "input": "me"}},
    "messages must be a list of messages, not []": {"messages": []},
    "a message must be an object with a role": {"messages": ["hi"]},
    "content must be text or a list of parts, not 3": {"messages": [{"role": "a", "content": 3}]},
    "the chat template refuses it: no cats": {"messages": [{"role": "cat"}]},
    "prompt must be text or token ids, not [1, -1]": {"prompt": [1, -1]},
    "nested too deep": {"prompt": "a", "response": "[" * 100_000},
    "--log-requests-level 3": says("...".join(["a" * 1024] * 2)),
    "the prompt is empty": {"prompt": []},
    "choices must be a list": {"prompt": "a", "response": {"choices": 1}},
    "completion_tokens must be a whole number": {"prompt": "a", "completion_tokens": -2},
    "a text is longer than 100 characters": {"prompt": "a" * 101},
    "the prompt has over 100 tokens": {"prompt": [1] * 101},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_is_named_with_its_cause(read, monkeypatch, cause):
    monkeypatch.setattr(fields, "LONGEST_TEXT", 100)
    with pytest.raises(TraceError, match=f"trace.jsonl, line 2: .*{re.escape(cause)}"):
        read(CHATS[0], BAD[cause])


def test_a_missing_or_unfit_tokenizer(tmp_path):
    log = write_trace(tmp_path, CHATS)
    with pytest.raises(TraceError, match=r"line 1: this request has text\. Give --tokenizer"):
        read_trace(log)
    with pytest.raises(TraceError, match="cannot load a tokenizer"):
        read_trace(log, tokenizer=str(tmp_path))
    ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path)
    with pytest.raises(TraceError, match=r"line 1: the tokenizer .* has no chat template"):
        read_trace(log, tokenizer=str(tmp_path))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
