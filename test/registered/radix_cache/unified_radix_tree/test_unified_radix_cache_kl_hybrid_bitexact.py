"""FULL+SWA+mamba: the exact model's KL is 0, with early window freeing on and off, and HiCache.

All classes play the same conversations and pin every plain follow-up to the same single value of
cached_tokens, so early freeing can shorten none of them.
"""

import re
import sys

import httpx
import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE, KlChecks, KlChecksUnderPressure, Script
from support.servers.oracles import assert_matches_exact_model
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.consistency import compare
from unified_cache.tools.conversations import write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=110, suite="server")

MODEL = ExactModel("MSFMSF")


class OnExactModel(KlChecks):
    early_freeing = "1"
    more_flags = ""
    max_kl = 0
    pool_tokens = 2304
    grid = MODEL.mamba_chunk_size
    scale = 48

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = (
            f"--max-total-tokens {cls.pool_tokens} --max-mamba-cache-size 48"
            f" --page-size {cls.grid} --mamba-track-interval {cls.grid}"
            f" --mamba-radix-cache-strategy extra_buffer --chunked-prefill-size 64 {cls.more_flags}"
        )
        env = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": cls.early_freeing}
        with CpuServer(MODEL, [*OUR_CACHE, *flags.split()], env=env) as server:
            assert "hybrid_swa=True hybrid_ssm=True" in server.log()
            yield server

    def test_replies_are_the_oracles(self, client):
        assert_matches_exact_model(client, MODEL)


class TestEarlyFreeingOn(OnExactModel, KlChecksUnderPressure):
    pass


class TestEarlyFreeingOff(TestEarlyFreeingOn):
    early_freeing = "0"


class TestHiCache(OnExactModel):
    """The model begins with a mamba layer, which SGLang 1.0.1 by itself would not load back."""

    more_flags = "--enable-hierarchical-cache --hicache-ratio 8 --enable-metrics"

    def test_conversations_resume_from_the_host(self, client):
        script = Script(self.scale, seed=3)
        first = [script.add() for _ in range(self.conversations)]
        for _ in range(4):  # more than the device holds
            script.add(opening=script.text(self.pool_tokens // 3))
        follow_ups = [script.add(parent) for parent in first]
        before = loaded_tokens(client)

        report = compare(client, script.turns, concurrency=1)

        self.check(report, script.turns, evicting=False)
        hits = [report.cached_tokens[turn] for turn in follow_ups]
        assert all(hits)
        assert loaded_tokens(client) - before == sum(hits)
        assert all(matches_oracle(MODEL, request.turn) for request in report.requests)

    def test_conversations_that_overflow_the_device_lose_no_hit(self, client):
        turns, before = write_turns(60, users=12), loaded_tokens(client)

        report = compare(client, turns)

        self.check(report, turns, evicting=False)
        assert loaded_tokens(client) > before


def loaded_tokens(client):
    """How much FULL KV the server has loaded from the host."""
    metrics = httpx.get(f"{client.url}/metrics", follow_redirects=True, trust_env=False).text
    counts = re.findall(r'^sglang:load_back_tokens_total{.*pool="kv".*} (.+)$', metrics, re.M)
    return sum(map(float, counts))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
