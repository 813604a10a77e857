"""Real servers with host pools four times the device's, on a workload that overflows both."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.kl import OUR_CACHE
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=200, suite="nightly")

MODEL = ExactModel("MSFMSF")
DEVICE_TOKENS = 1024
FLAGS = (
    f"--max-total-tokens {DEVICE_TOKENS} --max-mamba-cache-size 24 --page-size 16"
    " --mamba-track-interval 16 --mamba-radix-cache-strategy extra_buffer"
    " --chunked-prefill-size 128 --enable-hierarchical-cache --hicache-ratio 4"
)
TURNS = write_turns(120, users=24)


def hit_tokens(*flags):
    with CpuServer(MODEL, [*FLAGS.split(), *flags]) as server:
        assert "hicache_attached=True" in server.log()
        played = list(play(Client(server.url), TURNS, concurrency=1, logprobs=True))
    assert all(matches_oracle(MODEL, turn) for turn in played)
    assert sum(len(turn.tokens) + turn.reply_length for turn in TURNS) > 5 * DEVICE_TOKENS
    hits = sum(turn.reply.cached_tokens for turn in played)
    print(f"{hits} of {sum(len(turn.prompt) for turn in played)} prompt tokens hit with {flags}")
    return hits


@pytest.fixture(scope="module")
def stock_hits():
    return hit_tokens()


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_hits_at_least_as_much_as_stock_does_by_default(stock_hits, write_policy):
    assert hit_tokens(*OUR_CACHE, "--hicache-write-policy", write_policy) >= stock_hits


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
