"""A prefill server and a decode server, each with the cache, serve the exact model together."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import (
    HOST_TIER,
    PAGED,
    SMALL_POOLS,
    TOKENS,
    assert_exact_under_eviction,
)
from support.servers.disaggregation import disaggregated
from support.servers.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=300, suite="nightly")

FLAGS = [*SMALL_POOLS, "--num-reserved-decode-tokens", 32]
DECODE_CACHE = ["--disaggregation-decode-enable-radix-cache"]
WINDOW = 20  # no whole number of pages, so that the two servers round it


def test_both_servers_cache_and_retracted_requests_resume_from_the_host():
    model = ExactModel("MSFMSF", WINDOW)
    with disaggregated(
        model,
        [*FLAGS, *PAGED],
        decode=[
            *DECODE_CACHE,
            *("--disaggregation-decode-retraction-backup", "host_pool"),
            *("--hicache-ratio", 2),
        ],
        decode_env={"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"},
    ) as pair:
        assert_exact_under_eviction(pair, model)
        assert pair.decode.log().count("#retracted_reqs: 1") > 10


def assert_the_decode_server_hits(pair, model):
    """With the prefill server's cache empty, only the decode server can have a hit."""
    prompt = list(range(300, 500))
    first = pair.generate(prompt, 40)
    pair.flush_prefill()
    prompt += [*first.output_ids, *range(64)]
    second = pair.generate(prompt, 1)
    assert second.cached_tokens >= 192
    assert matches_oracle(model, PlayedTurn(prompt, second))


@pytest.mark.parametrize("page", [1, 16])
def test_the_decode_server_reuses_what_it_has_received(page):
    model = ExactModel("SFSF", WINDOW)
    with disaggregated(model, [*FLAGS, "--page-size", page], decode=DECODE_CACHE) as pair:
        assert_exact_under_eviction(pair, model)
        assert_the_decode_server_hits(pair, model)


def test_both_servers_load_a_prefix_from_their_hosts():
    model = ExactModel("MFMF")
    flags = [*FLAGS, *PAGED, *HOST_TIER, "--enable-metrics"]
    with disaggregated(model, flags, decode=DECODE_CACHE) as pair:

        def loaded():
            servers = pair.prefill, pair.decode
            return [read_metrics(server.url)["load_back_tokens_total"] for server in servers]

        assert_exact_under_eviction(pair, model)
        assert_the_decode_server_hits(pair, model)

        prompt = list(range(100, 300))
        prompt += pair.generate(prompt, 40).output_ids
        pair.generate([16] * (TOKENS - 128), 2)  # whatever the policy, it leaves no room for that
        before = loaded()
        prompt += range(64)
        turn = PlayedTurn(prompt, pair.generate(prompt, 8))
        assert matches_oracle(model, turn)
        assert turn.reply.cached_tokens >= 192
        prefill, decode = (now - was for now, was in zip(loaded(), before, strict=True))
        assert prefill > 0 and decode > 0, (prefill, decode)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
