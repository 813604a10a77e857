"""Two ranks, a store and disaggregation, each once on real servers, so that they gate a merge.

Every reply is held to the exact model's oracle. The nightly suite has the variants of each.
"""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import PAGED, SMALL_POOLS, assert_exact_under_eviction
from support.servers.disaggregation import disaggregated
from support.servers.operations import read_metrics, text
from support.servers.stores import ask, file_server, stored_bytes, words
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=70, suite="server")


def test_two_ranks_are_exact_under_eviction():
    model = ExactModel("MSFMSF")
    with CpuServer(model, [*SMALL_POOLS, *PAGED, "--tp-size", 2]) as server:
        assert server.log().count("source=registered('unified-cache')") == 2
        assert_exact_under_eviction(Client(server.url, timeout=120), model)


def test_a_conversation_resumes_from_the_store(tmp_path):
    rng = random.Random(0)
    with file_server(tmp_path) as server:
        client, history = Client(server.url, timeout=120), words(rng, 500, 700)
        history += ask(client, history).output_ids
        assert stored_bytes(tmp_path) > 0
        client.flush()
        ask(client.isolated(), history[::-1])  # overwrites the slots that the flush freed

        hit = ask(client, history + words(rng, 20, 30)).cached_tokens

        assert hit >= 0.9 * len(history)
        assert read_metrics(server.url)["unified_cache_storage_hit_tokens_total"] == hit


def test_the_prefill_server_and_the_decode_server_each_hit():
    model = ExactModel("SFSF", 20)
    flags = [*SMALL_POOLS, "--page-size", 16, "--num-reserved-decode-tokens", 32]
    with disaggregated(model, flags, decode=["--disaggregation-decode-enable-radix-cache"]) as pair:
        history = text(200, seed=0)

        def take_turn(seed):
            history.extend(text(64, seed))
            reply = ask(pair, history, model)
            history.extend(reply.output_ids)
            return reply.cached_tokens

        assert take_turn(1) == 0
        Client(pair.decode.url).flush()
        assert take_turn(2) >= 240, "the prefill server did not hit the first prompt"
        pair.flush_prefill()
        assert take_turn(3) >= 320, "the decode server did not hit the second prompt"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
