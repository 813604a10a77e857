"""--enable-unified-memory on a real server, whose one buffer is too small for its traffic."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SHARES_MEMORY_ON_PIPELINE_STAGES
from support.servers.kl import OUR_CACHE
from support.servers.operations import call
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=190, suite="nightly")

FLAGS = f"""
    --enable-unified-memory --max-total-tokens 2048 --max-mamba-cache-size 24
    --chunked-prefill-size 64 --enable-metrics {" ".join(OUR_CACHE)}
""".split()
TRACKED = "--mamba-radix-cache-strategy extra_buffer --mamba-track-interval 32"
LAUNCHES = {
    "all-three": ("MSFMSF", f"--page-size 16 {TRACKED}"),
    "window": ("SFSF", "--page-size 1"),
    "state": ("MFMF", f"--page-size 4 {TRACKED}"),
}
CONVERSATIONS, AT_ONCE, ROUNDS = 16, 4, 3


def converse(client, history, seed):
    """Two more turns of a conversation, which sometimes goes back on itself."""
    rng, turns = random.Random(seed), []
    for _ in range(2):
        prompt = history + rng.choices(range(1, 512), k=rng.randrange(30, 110))
        reply = client.generate(prompt, rng.choice([3, 20, 40]), logprobs=True)
        turns.append(PlayedTurn(prompt, reply))
        history[:] = rng.choice([prompt + reply.output_ids] * 3 + [prompt[:-20]])
    return turns


def tokens_missed_by_eviction(url):
    families = text_string_to_metric_families(call(f"{url}/metrics").text)
    return sum(
        sample.value
        for family in families
        if family.name.endswith("unified_cache_miss_tokens")
        for sample in family.samples
        if sample.labels["reason"].endswith("_evicted")
    )


@pytest.mark.parametrize(("pattern", "flags"), LAUNCHES.values(), ids=LAUNCHES)
def test_replies_are_exact_under_eviction(pattern, flags):
    model, histories, turns = ExactModel(pattern), [[] for _ in range(CONVERSATIONS)], []
    with CpuServer(model, [*FLAGS, *flags.split()]) as server, ThreadPoolExecutor(AT_ONCE) as users:
        client = Client(server.url)
        assert client.server_info()["enable_unified_memory"]
        assert f"hybrid_swa={'S' in pattern} hybrid_ssm={'M' in pattern}" in server.log()
        for first in range(0, ROUNDS * CONVERSATIONS, CONVERSATIONS):
            seeds = range(first, first + CONVERSATIONS)
            for played in users.map(converse, [client] * CONVERSATIONS, histories, seeds):
                turns += played
        evicted = tokens_missed_by_eviction(server.url)
        client.flush()  # only an idle server can, and that looks for leaks
        assert client.generate(turns[-1].prompt, 1).cached_tokens == 0
    assert [n for n, turn in enumerate(turns) if not matches_oracle(model, turn)] == []
    assert evicted > 2048, "too little was evicted"
    assert sum(turn.reply.cached_tokens > 0 for turn in turns) >= len(turns) // 3


def test_pipeline_stages_with_unlike_layers_agree_or_are_refused():
    launch = "MMMFMFFF", f"--page-size 4 {TRACKED} --pp-size 2"
    if SHARES_MEMORY_ON_PIPELINE_STAGES:
        test_replies_are_exact_under_eviction(*launch)
    else:
        with pytest.raises(ServerError, match="--enable-unified-memory with --pp-size"):
            test_replies_are_exact_under_eviction(*launch)


def test_a_pattern_that_sglang_cannot_share_is_refused():
    with pytest.raises(ServerError, match="Give each M"), CpuServer(ExactModel("MMSF"), FLAGS):
        pass


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
