"""Real servers with host pools four times the device's, on workloads that overflow the device."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.crowding import HOST_TIER, PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.kl import OUR_CACHE
from support.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=450, suite="nightly")

# With a mamba layer first, stock SGLang 1.0.1 would serve wrong tokens from the host.
MODEL = ExactModel("SMFSMF")
DEVICE_TOKENS = 1024
FLAGS = (
    f"--max-total-tokens {DEVICE_TOKENS} --max-mamba-cache-size 24 --page-size 16"
    " --mamba-track-interval 16 --mamba-radix-cache-strategy extra_buffer"
    " --chunked-prefill-size 128 --enable-hierarchical-cache --hicache-ratio 4"
)


def hit_rate(count, *flags):
    turns = write_turns(count, users=24)
    with CpuServer(MODEL, [*FLAGS.split(), *flags]) as server:
        assert "hicache_attached=True" in server.log()
        played = list(play(Client(server.url), turns, concurrency=1, logprobs=True))
    assert all(matches_oracle(MODEL, turn) for turn in played)
    assert sum(len(turn.tokens) + turn.reply_length for turn in turns) > 5 * DEVICE_TOKENS
    rate = sum(turn.reply.cached_tokens for turn in played) / sum(len(t.prompt) for t in played)
    print(f"{rate:.2%} of the prompt tokens hit with {flags}")
    return rate


@pytest.mark.parametrize(
    ("write_policy", "turns"),
    [("write_through", 400), ("write_through_selective", 120), ("write_back", 120)],
)
def test_the_default_policy_is_at_most_half_a_point_behind_stock(write_policy, turns):
    """Under write-through they tie, and over 120 turns either can lead by more than a point."""
    flags = "--hicache-write-policy", write_policy
    assert hit_rate(turns, *OUR_CACHE, *flags) >= hit_rate(turns, *flags) - 0.005


def test_the_default_policy_is_exact_under_write_back():
    """The KL test's TestHiCache has write-through."""
    model = ExactModel("MSFMSF")
    flags = [*SMALL_POOLS, *PAGED, *HOST_TIER, "--hicache-write-policy", "write_back"]
    with CpuServer(model, [*flags, "--enable-metrics"]) as server:
        assert_exact_under_eviction(Client(server.url), model)
        assert read_metrics(server.url)["load_back_tokens_total"] > 0


def test_a_draft_models_kv_comes_back_from_the_host_too(tmp_path):
    model = ExactModel("SFSF")
    flags = (
        "--speculative-algorithm EAGLE --speculative-eagle-topk 1 --speculative-num-steps 3"
        f" --speculative-num-draft-tokens 4 --max-total-tokens {DEVICE_TOKENS} --page-size 16"
        " --chunked-prefill-size 128 --enable-hierarchical-cache --hicache-ratio 4 --enable-metrics"
    )
    draft = ["--speculative-draft-model-path", model.save_draft(tmp_path)]
    with CpuServer(model, [*OUR_CACHE, *flags.split(), *draft]) as server:
        client, prompt = Client(server.url), list(range(16, 216))
        cold = client.generate(prompt, 40)
        for _ in range(3):
            client.isolated().generate(prompt * 2, 1)
        warm = client.generate(prompt, 40)
        assert read_metrics(server.url)["load_back_tokens_total"] > warm.cached_tokens == 192
    # A draft that read wrong KV would guess wrong, and need more steps.
    assert (warm.output_ids, warm.verify_steps) == (cold.output_ids, cold.verify_steps)
    assert cold.verify_steps < 20


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
