"""Hints and explanations through the official `openai` and `anthropic` packages."""

import json
import random
import re
import string
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from sglang.test.ci.ci_register import register_cpu_ci
from transformers import ByT5Tokenizer

from support.in_process.hints import action, envelope
from support.inputs.logs import save_tokenizer
from support.inputs.tiny_models import mellum
from support.servers.kl import OUR_CACHE
from support.servers.operations import eventually, text
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.names import CHECKPOINT, RETAIN
from unified_cache.tools.client import Client

register_cpu_ci(est_time=150, suite="nightly")

STEP, TOKENS = 64, 4096
MODEL = ExactModel("SMF", window=128, vocab_size=256, mamba_chunk_size=STEP)
FLAGS = f"""
    --max-total-tokens {TOKENS} --swa-full-tokens-ratio 0.7 --max-mamba-cache-size 30
    --page-size 16 --chunked-prefill-size 1024 --mamba-radix-cache-strategy extra_buffer
    --tp-size 2
""".split()
MARK = {"cache_control": {"type": "ephemeral"}}
OPENING = len("<system>")


def chat(server, system, question, stream, extra):
    messages = [{"role": "system", "content": [system]}, {"role": "user", "content": question}]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.openai.chat.completions.create(
        model="model", messages=messages, max_tokens=4, temperature=0, extra_body=extra, **options
    )
    *earlier, last = reply if stream else [reply]
    choices = [choice for chunk in (*earlier, last) for choice in chunk.choices]
    words = "".join((each.delta if stream else each.message).content or "" for each in choices)
    details = last.usage.prompt_tokens_details
    return last, words, last.usage.prompt_tokens, details.cached_tokens if details else 0


def responses(server, system, question, stream, extra):
    content = [{**system, "type": "input_text"}]
    items = [{"role": "system", "content": content}, {"role": "user", "content": question}]
    options = {"model": "model", "input": items, "max_output_tokens": 6, "temperature": 0}
    reply = server.openai.responses.create(**options, stream=stream, extra_body=extra)
    last = list(reply)[-1].response if stream else reply
    usage = last.usage
    return last, last.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens


def messages(server, system, question, stream, extra):
    options = {
        "model": "model",
        "system": [system],
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 4,
        "extra_body": {"temperature": 0, **extra},
    }
    if stream:
        with server.anthropic.messages.stream(**options) as events:
            last = events.get_final_message()
    else:
        last = server.anthropic.messages.create(**options)
    words = "".join(block.text for block in last.content)
    cached = last.usage.cache_read_input_tokens or 0
    return last, words, last.usage.input_tokens + cached, cached


def prose(length):
    return "".join(random.choices(string.ascii_letters, k=length))


@contextmanager
def serving(folder, *flags, **env):
    flags = [*flags, *OUR_CACHE, "--enable-cache-report", "--served-model-name", "model"]
    with CpuServer(save_tokenizer(folder), flags, env=env) as server:
        options = {"api_key": "none", "max_retries": 0}
        yield SimpleNamespace(
            openai=openai.OpenAI(base_url=f"{server.url}/v1", **options),
            anthropic=anthropic.Anthropic(base_url=server.url, **options),
            client=Client(server.url),
            log=server.log,
        )


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    env = {"UNIFIED_CACHE_EXPLAIN": "1", "UNIFIED_CACHE_RETAIN_SHARE": "0.5"}
    with serving(MODEL.save(tmp_path_factory.mktemp("model")), *FLAGS, **env) as server:
        yield server


@pytest.fixture
def server(running):
    random.seed(0)  # SGLang counts no prompt in a stream of /v1/messages that has no text
    running.client.flush()
    yield running
    print(running.log()[-4000:])  # pytest shows it for a failure


@pytest.fixture(
    params=[(route, stream) for route in (chat, responses, messages) for stream in (False, True)],
    ids=lambda param: param[0].__name__ + "-streamed" * param[1],
)
def ask(request, server):
    """Returns the hit. Each reply must be exact, and explain itself."""
    route, stream = request.param
    tokenizer = ByT5Tokenizer(extra_ids=0)

    def ask(system, question, block=None, **extra):
        block = {"type": "text", "text": system, **(block or {})}
        last, words, prompt_tokens, hit = route(server, block, question, stream, extra)
        prompt = [3 + byte for byte in f"<system>{system}<user>{question}<assistant>".encode()]
        assert prompt_tokens == len(prompt)
        length = last.usage.output_tokens if route is responses else 4  # 0.5 takes 2 off its limit
        assert ascii_of(words) == ascii_of(oracle(tokenizer, prompt, length))

        why = last.unified_cache
        assert why["hit_tokens"] == hit
        assert hit + sum(why["miss_tokens"].values()) == prompt_tokens
        assert eventually(lambda: json.dumps({"rid": last.id, **why}) in server.log())
        return hit

    return ask


def oracle(tokenizer, prompt, length):
    tokens = []
    for _ in range(length):
        tokens.append(int(MODEL.logits(prompt + tokens)[-1].argmax()))
    ends = [at for at, token in enumerate(tokens) if token in (0, tokenizer.eos_token_id)]
    return tokenizer.decode(tokens[: min(ends, default=length)], skip_special_tokens=True)


def ascii_of(words):
    """A stream may give up on bytes that are no character, and a route may trim the text."""
    return re.sub("[^!-~]", "", words)


def test_the_second_request_hits_a_marked_block(ask):
    plain, marked, hinted = prose(300), prose(300), prose(300)
    hints = envelope(action(CHECKPOINT, positions=[OPENING + 300]))
    ask(plain, prose(400))
    ask(marked, prose(400), MARK)
    ask(hinted, prose(400), kv_hints=hints)
    assert ask(plain, prose(50)) == 0
    for system in marked, hinted:
        assert OPENING + 300 - STEP < ask(system, prose(50)) <= OPENING + 300


def test_a_retained_conversation_survives_a_flood_that_evicts_another(ask, server):
    ways = [
        {},
        {"block": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}},
        {"prompt_cache_retention": "24h"},
        {"kv_hints": envelope(action(RETAIN, ttl_seconds=600))},
    ]
    turns = [(prose(100), prose(200)) for _ in ways]
    for turn, fields in zip(turns, ways, strict=True):
        ask(*turn, **fields)
    for seed in range(3 * TOKENS // 300):
        server.client.generate(text(300, seed), 1)
    other, *retained = (ask(system, f"{question}<assistant>and?") for system, question in turns)
    assert other == 0 and min(retained) > 300 - STEP


def test_a_batch_of_marked_forking_and_plain_prompts_is_exact_and_keeps_each_mark(server):
    opening = text(130, 0)
    server.client.generate(opening + text(100, 1), 1)
    prompts = [text(260, 2), text(90, 3), opening + text(150, 4), text(260, 5), text(600, 6)]
    hints = envelope(action(CHECKPOINT, positions=[140]))
    body = {
        "input_ids": prompts,
        "kv_hints": [hints, None, None, hints, None],
        "sampling_params": {"temperature": 0, "max_new_tokens": 1},
    }
    replies = httpx.post(f"{server.client.url}/generate", json=body, trust_env=False, timeout=600)
    for prompt, reply in zip(prompts, replies.raise_for_status().json(), strict=True):
        assert reply["output_ids"] == [MODEL.logits(prompt)[-1].argmax()]
    for marked in prompts[0], prompts[3]:
        second = server.client.generate(prompt := marked[:140] + text(20, 7), 1)
        assert second.cached_tokens == 2 * STEP
        assert second.output_ids == [MODEL.logits(prompt)[-1].argmax()]


def test_the_last_chunk_of_a_plain_stream_is_explained_and_still_has_its_choice(server):
    turn = {"model": "model", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
    for n in 1, 2:
        chunks = list(server.openai.chat.completions.create(**turn, stream=True, n=n))
        assert all(chunk.choices for chunk in chunks) and "hit_tokens" in chunks[-1].unified_cache
    events = list(server.anthropic.messages.create(**turn, stream=True))
    assert events[-1].type == "message_stop" and "hit_tokens" in events[-1].unified_cache
    completion = server.openai.completions.create(model="model", prompt="hi", max_tokens=2)
    assert "hit_tokens" in completion.unified_cache


def test_a_bad_envelope_is_refused_and_a_bad_lifetime_is_logged(server):
    block = {"type": "text", "text": "hi"}
    for route, error in (chat, openai), (responses, openai), (messages, anthropic):
        with pytest.raises(error.BadRequestError, match="kv_hints"):
            route(server, block, "hi", False, {"kv_hints": {"actions": 1}})
    chat(server, block, "hi", False, {"prompt_cache_retention": "for ever"})
    assert "needs ttl_seconds" in server.log()


def test_marks_need_no_setting_and_work_in_tokenizer_workers(tmp_path):
    """On a model with windows and pages of one token. A worker cannot load the exact model."""
    model = mellum()
    model.resize_token_embeddings(256)
    model.save_pretrained(tmp_path)
    with serving(tmp_path, "--tokenizer-worker-num", "2") as server:
        for route in chat, responses, messages:
            block = {"type": "text", "text": prose(300), **MARK}
            replies = [route(server, block, start + prose(300), False, {}) for start in "ab"]
            first, second = (hit for *_, hit in replies)
            assert first < 2 * OPENING and second == OPENING + 299
            assert not hasattr(replies[1][0], "unified_cache")
        assert "was ignored" not in server.log()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
