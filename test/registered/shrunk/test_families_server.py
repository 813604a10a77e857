"""Each model family, shrunk: a hit gives what a cold run gives, and a planted fault does not."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers import shrunk
from support.servers.mooncake import ENVIRONMENT, Mooncake
from support.servers.network import in_private_network
from support.servers.planted import LOST_SIDECAR, SKIPPED_STATE, STALE_WINDOW
from support.servers.shrunk import HOST, MTP, TOLERANCE, serving

register_cpu_ci(est_time=800, suite="nightly")

FAULTS = {
    "gpt-oss": [STALE_WINDOW],
    "gemma-4": [STALE_WINDOW],
    "mimo": [STALE_WINDOW],
    "nemotron-3": [SKIPPED_STATE],
    "qwen3.5": [SKIPPED_STATE],
    "kimi-k3": [SKIPPED_STATE],
    "deepseek-v3.2": [LOST_SIDECAR],
    "deepseek-v4": [STALE_WINDOW, LOST_SIDECAR],
}
MAY_SHARE_MEMORY = [family for family in FAULTS if not family.startswith("deepseek")]


@pytest.mark.parametrize("family", FAULTS)
def test_with_a_host_tier_and_a_store(tmp_path, family):
    with serving(family, tmp_path, HOST, store="file") as served:
        shrunk.check_conversations(served)
        assert shrunk.total(served, "sglang:load_back_tokens_total") > 0

        prompt = shrunk.store_a_prompt(served)
        assert shrunk.hit_twice(served, prompt) <= TOLERANCE
        for fault in FAULTS[family]:
            with served.planted(fault):
                assert shrunk.hit_twice(served, prompt) > 10 * TOLERANCE, fault


@in_private_network
def test_keys_and_values_of_different_widths_on_mooncake(tmp_path):
    with Mooncake(), serving("mimo", tmp_path, HOST, store="mooncake", env=ENVIRONMENT) as served:
        assert shrunk.hit_twice(served, shrunk.store_a_prompt(served)) <= TOLERANCE


@pytest.mark.parametrize("family", MAY_SHARE_MEMORY)
def test_on_shared_memory(tmp_path, family):
    with serving(family, tmp_path) as served:
        assert served.client.server_info()["unified_cache"]["shared_memory"]
        shrunk.check_conversations(served)


@pytest.mark.parametrize("family", ["mimo", "nemotron-3", "qwen3.5"])
def test_with_the_familys_own_draft(tmp_path, family):
    with serving(family, tmp_path, MTP) as served:
        assert served.client.server_info()["unified_cache"]["shared_memory"] == (family != "mimo")
        replies = [turn.reply for turn in shrunk.check_conversations(served)]
    steps = sum(reply.verify_steps for reply in replies)
    assert 0 < steps < sum(len(reply.output_ids) - 1 for reply in replies), "no guess was right"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
