"""A `cache_salt` keeps tenants apart on every route of a real server.

Few routes report their hits, so they are read from the explanations in the log.
"""

import json
import re
import sys
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import grpc
import httpx
import pytest
import tokenizers
import transformers
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_GRPC_SERVER
from support.inputs.logs import TEMPLATE
from support.servers.kl import OUR_CACHE
from support.servers.operations import eventually
from unified_cache.cpu import local_server
from unified_cache.cpu.ports import free_port
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=240, suite="nightly")

_numbers = count(1000)


def user(text):
    return [{"role": "user", "content": text}]


ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1}}
OLLAMA = {"stream": False, "options": {"num_predict": 1}}
GENERATION = {
    "/generate": lambda text: {"text": text, **ONE_TOKEN},
    "/generate?batch": lambda text: {"text": [text, text[::-1]], **ONE_TOKEN},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/completions?batch": lambda text: {"prompt": [text, text[::-1]], "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": user(text), "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 1},
    "/v1/messages?stream": lambda text: {"messages": user(text), "max_tokens": 1, "stream": True},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 16},
    "/v1/score": lambda text: {"query": text, "items": ["a"], "label_token_ids": [5, 6]},
    "/api/chat": lambda text: {"messages": user(text), **OLLAMA},
    "/api/generate": lambda text: {"prompt": text, **OLLAMA},
    "/invocations": lambda text: {"messages": user(text), "max_tokens": 1},
    "/vertex_generate": lambda text: {"instances": [{"text": text}], "parameters": ONE_TOKEN},
}
EMBEDDING = {
    "/encode": lambda text: {"text": text},
    "/classify": lambda text: {"text": text},
    "/v1/embeddings": lambda text: {"input": text},
    "/v1/embeddings?batch": lambda text: {"input": [text, text[::-1]]},
    "/v1/classify": lambda text: {"input": text},
    "/v1/rerank": lambda text: {"query": text, "documents": ["a"]},
}


@contextmanager
def serving(folder, model_class, *flags, **env):
    """With a token for each byte, in the one form that the Rust server reads."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 257}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_labels": 1}
    model_class(transformers.Qwen2Config(**sizes, **heads)).save_pretrained(folder)
    by_byte = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: at for at, token in enumerate(["<end>", *sorted(by_byte.alphabet())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = by_byte(False), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    flags = [*OUR_CACHE, "--served-model-name", "m", *flags]
    with CpuServer(folder, flags, env={"UNIFIED_CACHE_EXPLAIN": "1", **env}) as server:
        yield server


def post(server, route, body):
    return httpx.post(server.url + route, json={"model": "m", **body}, timeout=120, trust_env=False)


def logged_hits(server):
    """Whether each long prompt has hit. A line may reach the log after its request's reply."""
    lines = map(json.loads, re.findall(r"unified-cache: explain (.*)\n", server.log()))
    tokens = [(why["hit_tokens"], sum(why["miss_tokens"].values())) for why in lines]
    return [hit > missed for hit, missed in tokens if hit + missed > 128]


def hits_under_salts(server, body_of, send, prompts=1):
    """Whether one prompt, or any of a batch, hits under the salts a, a and b, and with none."""
    number = next(_numbers)
    body, hits = body_of(f"{number} {'Name the river. ' * 12}{number}"), []
    for salt in "a", "a", "b", None:
        start = len(logged_hits(server))
        end = start + prompts
        send(body | ({"cache_salt": salt} if salt else {}))
        eventually(lambda end=end: len(logged_hits(server)) >= end)
        hits.append(any(logged_hits(server)[start:]))
    return hits


def leaks(server, routes):
    """The routes on which a salt does not give hits of its own, and only those."""
    hits = {
        route: hits_under_salts(
            server,
            body_of,
            lambda body, route=route: post(server, route, body).raise_for_status(),
            prompts=2 if route.endswith("?batch") else 1,
        )
        for route, body_of in routes.items()
    }
    return {route: seen for route, seen in hits.items() if seen != [False, True, False, False]}


def test_routes_that_generate_on_several_tokenizer_workers(tmp_path):
    with serving(tmp_path, transformers.Qwen2ForCausalLM, "--tokenizer-worker-num", "2") as server:
        assert not leaks(server, GENERATION)
        refused = post(server, "/v1/score", GENERATION["/v1/score"]("a") | {"cache_salt": 7})
        assert refused.status_code == 400 and "cache_salt must be one string" in refused.text


def test_routes_that_embed(tmp_path):
    port, classifier = free_port(), transformers.Qwen2ForSequenceClassification
    flags = ["--grpc-port", str(port)] if HAS_GRPC_SERVER else []
    with serving(tmp_path, classifier, "--is-embedding", *flags) as server:
        assert not leaks(server, EMBEDDING)
        if flags:
            with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as to:
                call = to.unary_unary("/sglang.runtime.v1.SglangService/OpenAIEmbed")

                def send(body):  # as the first field of a message, with a length of two bytes
                    data = json.dumps({"model": "m", **body}).encode()
                    call(bytes([10, len(data) & 127 | 128, len(data) >> 7]) + data, timeout=120)

                hits = hits_under_salts(server, EMBEDDING["/v1/embeddings"], send)
            assert hits == [False, True, False, False]


def test_the_rust_server_keeps_a_salt_only_on_the_routes_that_its_refusal_names(tmp_path):
    env = {"SGLANG_RUST_SERVER": "1", "UNIFIED_CACHE_ALLOW_RUST_SERVER": "1"}
    routes = "/generate", "/generate?batch", "/v1/chat/completions", "/v1/completions"
    with (
        patch.object(local_server, "_READY", "Tree cache initialized"),  # it never says "fired up"
        serving(tmp_path, transformers.Qwen2ForCausalLM, **env) as server,
    ):
        eventually(lambda: post(server, "/generate", {"text": "a", **ONE_TOKEN}).is_success)
        leaking = leaks(server, {route: GENERATION[route] for route in routes})
        assert list(leaking) == ["/v1/completions"]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
