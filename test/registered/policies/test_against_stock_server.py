"""The same conversations on a stock server and on ours, with pools too small for them."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_CHECKPOINT_LEVELS
from support.servers.kl import OUR_CACHE
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import play, reusable_tokens, write_turns
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=120, suite="nightly")

MODEL = ExactModel("SMFSMF")
FLAGS = (
    "--max-total-tokens 4096 --max-mamba-cache-size 20 --page-size 16 --mamba-track-interval 16"
    " --mamba-radix-cache-strategy extra_buffer --chunked-prefill-size 64"
)
TURNS = write_turns(100, users=12)


def share_reused(*flags):
    with CpuServer(MODEL, [*FLAGS.split(), *flags]) as server:
        assert ("source=registered('unified-cache')" in server.log()) == bool(flags)
        played = list(play(Client(server.url), TURNS, concurrency=1, logprobs=True))
    assert all(matches_oracle(MODEL, turn) for turn in played)
    hits, reusable = sum(turn.reply.cached_tokens for turn in played), reusable_tokens(played)
    print(f"{hits} of {reusable} reusable tokens hit with {flags}")
    return hits / reusable


def test_the_default_policy_gets_more_cached_tokens_with_exact_outputs():
    gain = 1.1 if HAS_CHECKPOINT_LEVELS else 1.3  # stock then wastes no states on chunk ends
    assert share_reused(*OUR_CACHE) > gain * share_reused()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
