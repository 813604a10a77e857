"""Hints, priorities, a cap and explanations on servers of several processes, all under eviction."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import LOADS_PLUGINS_IN_TOKENIZER_WORKERS
from support.in_process.engine import GRANTED
from support.in_process.hints import action, envelope
from support.servers.crowding import HOST_TIER, PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.servers.disaggregation import disaggregated
from support.servers.kl import OUR_CACHE
from support.servers.operations import eventually, read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=300, suite="nightly")

MODEL = ExactModel("MSFMSF", vocab_size=10_000)  # SGLang's trial prefills need that many
FLAGS = [*SMALL_POOLS, *PAGED, "--enable-metrics"]
SETTINGS = {"UNIFIED_CACHE_EXPLAIN": "1", "UNIFIED_CACHE_TENANT_SHARE": "0.5", **GRANTED}


def retain(seconds):
    return envelope(action("unified-cache.retain", ttl_seconds=seconds))


HINTS = None, envelope(action("unified-cache.release")), retain(0.05), retain(0.5), retain(60)


def steer(client, fields):
    """Add `fields()` to each of the client's requests. Returns a list that gets their meta_info."""
    post, metas = client._post, []

    def post_with_fields(path, **request):
        response = post(path, json=request["json"] | fields())
        metas.append(response.json()["meta_info"])
        return response

    client._post = post_with_fields
    return metas


@pytest.mark.parametrize(
    "flags",
    [
        ["--tp-size", 2, *HOST_TIER],
        ["--pp-size", 2, "--enable-dynamic-chunking"],
        [
            "--tp-size",
            2,
            "--attn-dp-size",
            2,
            "--max-mamba-cache-size",
            48,
            "--chunked-prefill-size",
            128,
        ],
    ],
    ids=["tp_and_host", "pp", "dp_attention"],
)
def test_ranks_are_exact_while_lifetimes_end(flags):
    rng = random.Random(0)
    with CpuServer(MODEL, [*FLAGS, *flags], env=SETTINGS) as server:
        assert "Failed to profile" not in server.log()
        client = Client(server.url, timeout=120)
        metas = steer(
            client,
            lambda: {
                "kv_hints": rng.choice(HINTS),
                "priority": rng.randrange(2),
                "cache_salt": "a",
            },
        )
        assert_exact_under_eviction(client, MODEL)
        hits = [meta["unified_cache"]["hit_tokens"] for meta in metas]
        assert hits == [meta["cached_tokens"] for meta in metas]
        eventually(
            lambda: read_metrics(server.url)["unified_cache_tenant_hit_tokens_total"] == sum(hits)
        )
        assert read_metrics(server.url)["unified_cache_hints_total"] > len(metas) / 2


def test_several_tokenizer_workers():
    # A worker that loads no plugin could not read the exact model's config.
    flags = [*OUR_CACHE, "--max-total-tokens", 512, "--tokenizer-worker-num", 2]
    with CpuServer("distilbert/distilgpt2", flags, env=SETTINGS) as server:
        client = Client(server.url, timeout=120)
        metas = steer(client, dict)
        for _ in range(4):
            client.generate(range(1, 100), 2)
        eventually(lambda: server.log().count("unified-cache: explain") == 4)
        assert (
            "explanations are only in the log" in server.log()
        ) != LOADS_PLUGINS_IN_TOKENIZER_WORKERS
    expected = [
        meta["cached_tokens"] if LOADS_PLUGINS_IN_TOKENIZER_WORKERS else None for meta in metas
    ]
    assert [meta.get("unified_cache", {}).get("hit_tokens") for meta in metas] == expected


def test_a_prefill_server_retains_and_explains():
    rng, fields = random.Random(0), {"kv_hints": retain(600)}
    with disaggregated(MODEL, FLAGS, env=SETTINGS) as pair:
        metas = steer(pair, lambda: fields)
        prompts = [rng.choices(range(1, 500), k=200) for _ in range(13)]
        for prompt in prompts:
            pair.generate(prompt, 2)
            fields = {}
        hits = [pair.generate([*prompt, 1], 2).cached_tokens for prompt in prompts[:2]]
        assert hits[0] >= 160 and hits[1] == 0
        assert f'"hit_tokens": {hits[0]},' in pair.prefill.log()
        assert not any("unified_cache" in meta for meta in metas)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
