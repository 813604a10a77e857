"""DP attention: each replica has a cache of its own, and every forward pass is shared.

A replica that has no work runs idle batches, and those that have less are padded.
"""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import HOST_TIER, PAGED, SMALL_POOLS, TOKENS
from support.servers.drafts import accepted_per_step, mtp_flags
from support.servers.operations import listening_addresses
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=240, suite="nightly")


@pytest.mark.parametrize(
    ("pattern", "ranks", "host", "drafts"),
    [("MSFMSF", 2, [], False), ("MSFMSF", 4, HOST_TIER, False), ("MFMF", 2, [], True)],
    ids=["alone", "two_ranks_each_and_host", "mtp"],
)
def test_replicas_are_exact_under_eviction(tmp_path, pattern, ranks, host, drafts):
    model = ExactModel(pattern)
    flags = [*SMALL_POOLS, *PAGED, *host, "--tp-size", ranks, "--attn-dp-size", 2]
    flags += ["--max-mamba-cache-size", 48, "--chunked-prefill-size", 128]  # each gets half
    with CpuServer(model, flags + (mtp_flags(model, tmp_path) if drafts else [])) as server:
        assert server.log().count("source=registered('unified-cache')") == ranks
        assert listening_addresses() == {"127.0.0.1"}
        client = Client(server.url, timeout=120)
        played = list(play(client, write_turns(96), logprobs=True))
        replicas = client.server_info()["internal_states"]

    assert [at for at, turn in enumerate(played) if not matches_oracle(model, turn)] == []
    reusable = reusable_tokens(played)
    distinct = sum(len(turn.prompt) + len(turn.reply.output_ids) for turn in played) - reusable
    assert distinct > 2 * 2 * TOKENS, "the pools were not turned over"
    assert sum(turn.reply.cached_tokens for turn in played) > 0.4 * reusable
    assert [replica["unified_cache"]["policy"] for replica in replicas] == ["adaptive"] * 2
    assert not drafts or accepted_per_step(played) > 2.5


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
