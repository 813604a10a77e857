"""A prefill server and a decode server, each with the cache, serve the exact model together."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.crowding import PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.disaggregation import disaggregated
from unified_cache.cpu.exact import ExactModel

register_cpu_ci(est_time=300, suite="nightly")

FLAGS = [*SMALL_POOLS, "--num-reserved-decode-tokens", 32]
DECODE_CACHE = ["--disaggregation-decode-enable-radix-cache"]
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio", 4]
WINDOW = 20  # no whole number of pages, so that the two servers round it


def test_both_servers_cache_and_retracted_requests_resume_from_the_host():
    model = ExactModel("MSFMSF", WINDOW)
    with disaggregated(
        model,
        [*FLAGS, *PAGED],
        decode=[
            *DECODE_CACHE,
            *("--disaggregation-decode-retraction-backup", "host_pool"),
            *("--hicache-ratio", 2, "--disable-overlap-schedule"),
        ],
        decode_env={"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"},
    ) as pair:
        assert_exact_under_eviction(pair, model)
        assert pair.decode.log().count("#retracted_reqs: 1") > 10


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [("SFSF", []), ("SFSF", ["--page-size", 16]), ("MFMF", [*PAGED, *HOST_TIER])],
    ids=["window", "paged_window", "mamba_host_tier"],
)
def test_the_decode_server_reuses_what_it_has_received(pattern, flags):
    model = ExactModel(pattern, WINDOW)
    with disaggregated(model, [*FLAGS, *flags], decode=DECODE_CACHE) as pair:
        assert_exact_under_eviction(pair, model)

        # With the prefill server's cache empty, only the decode server can have a hit.
        prompt = list(range(300, 500))
        first = pair.generate(prompt, 40)
        pair.flush_prefill()
        prompt += [*first.output_ids, *range(64)]
        second = pair.generate(prompt, 1)
        assert second.cached_tokens >= 192
        assert second.output_ids == [model.logits(prompt)[-1].argmax()]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
