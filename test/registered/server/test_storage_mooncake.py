"""Two live servers on one real Mooncake store, which dies and comes back."""

import random
import sys
import time

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.mooncake import ENVIRONMENT, Mooncake, in_private_network
from support.operations import read_metrics
from support.stores import FLAGS, MODEL, OUR_CACHE, ask, take_turn, wait_for_writes, words
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=180, suite="nightly")

_RECOVERY_SECONDS = 120
_MOST_MISSED = 32
"""Under a tenth of the shortest history. A turn on the other server adds over 100."""


def mooncake_server():
    storage = "--hicache-storage-backend mooncake --hicache-storage-prefetch-policy timeout"
    return CpuServer(MODEL, [*FLAGS, *OUR_CACHE, *storage.split()], env=ENVIRONMENT)


def alternate(servers, history, turns, rng):
    """How much of the history each turn has computed again."""
    missed = []
    for turn in range(turns):
        server = servers[turn % 2]
        missed.append(take_turn(Client(server.url, timeout=60), history, rng))
        wait_for_writes(server)
    return missed


def crosses_over(first, second, rng):
    prompt = words(rng, 300, 300)
    ask(Client(first.url), prompt)
    wait_for_writes(first)
    return ask(Client(second.url), prompt).cached_tokens > 0


@in_private_network
def test_a_conversation_alternates_between_two_servers():
    rng = random.Random(0)
    with Mooncake() as store, mooncake_server() as one, mooncake_server() as two:
        servers, history = (one, two), words(rng, 300, 300)
        assert max(alternate(servers, history, 6, rng)[1:]) <= _MOST_MISSED
        assert all(read_metrics(s.url)["unified_cache_storage_hit_tokens_total"] for s in servers)

        store.close()
        started = time.monotonic()
        assert min(alternate(servers, history, 4, rng)[1:]) > 80
        print(f"Four turns without the store took {time.monotonic() - started:.1f} s")

        with Mooncake():
            started = time.monotonic()
            while not (crosses_over(one, two, rng) and crosses_over(two, one, rng)):
                assert time.monotonic() - started < _RECOVERY_SECONDS, one.log() + two.log()
            print(f"Hits were back after {time.monotonic() - started:.1f} s")
            assert max(alternate(servers, history, 4, rng)[1:]) <= _MOST_MISSED
            Client(two.url).flush()
            assert take_turn(Client(two.url), history, rng) <= _MOST_MISSED


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
