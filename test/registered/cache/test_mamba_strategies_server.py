"""The other ways in which a server can come by its mamba states, under concurrent load."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.kl import OUR_CACHE
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

register_cpu_ci(est_time=150, suite="nightly")

POOLS = "--max-total-tokens 4096 --max-mamba-cache-size 40 --max-running-requests 4"
TRACKED = "--page-size 16 --mamba-track-interval 32 --chunked-prefill-size 64"
STRATEGY = "--mamba-radix-cache-strategy"
LAUNCHES = {
    "lazy": ("MSFMSF", f"{STRATEGY} extra_buffer_lazy {TRACKED}"),
    "no-buffer": ("MSFMSF", f"{STRATEGY} no_buffer --page-size 1 --disable-overlap-schedule"),
    # Decoding requests shorten a mixed batch's chunk, which moves tracking off the page grid.
    "mixed-chunk": ("MFMF", f"{STRATEGY} extra_buffer {TRACKED} --enable-mixed-chunk"),
}


def converse(client, seed):
    """Asks for no logprobs, which would keep prefill and decode in separate batches."""
    rng, history, turns = random.Random(seed), [], []
    for _ in range(5):
        prompt = history + rng.choices(range(1, 512), k=rng.randrange(40, 150))
        reply = client.generate(prompt, rng.choice([3, 20, 40]))
        turns.append((prompt, reply))
        history = [*prompt, *reply.output_ids]
        history = history[: rng.choice([len(history), len(history), len(prompt) - 20])]
    return turns


@pytest.mark.parametrize(("pattern", "flags"), LAUNCHES.values(), ids=LAUNCHES)
def test_replies_are_exact(pattern, flags):
    model = ExactModel(pattern)
    with (
        CpuServer(model, [*OUR_CACHE, *f"{POOLS} {flags}".split()]) as server,
        ThreadPoolExecutor(4) as users,
    ):
        conversations = list(users.map(converse, [Client(server.url)] * 12, range(12)))
    turns = [turn for conversation in conversations for turn in conversation]
    for prompt, reply in turns:
        assert matches_oracle(model, PlayedTurn(prompt, reply)), f"hit {reply.cached_tokens}"
    assert sum(reply.cached_tokens > 0 for _, reply in turns) >= len(turns) // 3


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
