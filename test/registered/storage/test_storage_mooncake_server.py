"""A real Mooncake store, which dies and comes back, behind live servers and servers in process."""

import json
import random
import sys
import threading
import time

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import COPIES_HND_PAGES_TO_THE_HOST
from support.in_process.engine import Scheduler, open_engine
from support.in_process.scheduler import SMALL, text
from support.in_process.storage import serving_with_storage, storage_tier
from support.servers.mooncake import ENVIRONMENT, Mooncake
from support.servers.network import in_private_network
from support.servers.operations import read_metrics
from support.servers.stores import FLAGS, MODEL, OUR_CACHE, ask, take_turn, wait_for_writes, words
from unified_cache.cpu.server import CpuServer
from unified_cache.replay.settings import Settings
from unified_cache.tools.client import Client

register_cpu_ci(est_time=240, suite="nightly")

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


def in_process(tag=None, **settings):
    server_args = {
        "hicache_storage_backend": "mooncake",
        "hicache_storage_backend_extra_config": json.dumps({"extra_backend_tag": tag}),
    }
    settings = {"shape": "swa", "environment": ENVIRONMENT} | settings
    return serving_with_storage("", server_args, **settings)


@in_private_network
def test_other_tags_byte_orders_and_a_cleared_or_dead_store_hit_nothing():
    prompt = text(300)

    def hit(**settings):
        with in_process(**settings) as server:
            return server.serve(prompt).hit

    def hit_in_another_order():
        """With no stand-in model, which cannot index such pools."""
        server_args = storage_tier(hicache_storage_backend="mooncake")
        environment = ENVIRONMENT | {
            "SGLANG_USE_HND_KVCACHE": str(int(COPIES_HND_PAGES_TO_THE_HOST))
        }
        pools = SMALL | {"shape": "swa", "page": 16}
        with open_engine(
            Settings(server_args=server_args, environment=environment, **pools)
        ) as engine:
            if not COPIES_HND_PAGES_TO_THE_HOST:  # only a GPU has the host pools that SGLang tags
                pool = engine.cache.host_pool_group.get_entry().host_pool
                pool.storage_format_tag = "unified-token-major"
            server = Scheduler(engine)
            request = server.submit(prompt, [1])
            server.run()
            engine.link.finish()
            engine.cache.detach_storage_backend()
            return request.hit

    with Mooncake() as mooncake:
        assert [hit(), hit()] == [0, 288]
        assert [hit(tag=tag) for tag in "aba"] == [0, 0, 288]
        assert [hit_in_another_order(), hit_in_another_order()] == [0, 288]

        with in_process() as server:
            store = server.engine.cache.attachment.store
            client, buffers = store.backend.client.store, store.backend.buffers([64, 63, 64])
            assert store.backend.set(["stock's"], buffers[:1]) == [True]
            for key, buffer in zip(["stock's", "absent"], buffers[1:], strict=True):
                assert store.backend.get([key], [buffer]) == [False]
            assert store.backend.get(["absent", "stock's"], buffers[::2]) == [False, True]

            assert server.serve(prompt).hit == 288  # Mooncake now leases what has been read
            server.flush()
            server.engine.cache.clear_storage_backend()
            while store.is_clearing:
                server.link.wait_for_store()
            assert server.serve(prompt).hit == 0
            assert client.is_exist("stock's") == 1
            server.flush()

            mooncake.close()
            for _ in range(3):
                assert store.readers.is_up()
                assert server.serve(text(300)).hit == 0
            assert not store.readers.is_up()
    for thread in threading.enumerate():  # Python aborts if it exits while one is in Mooncake
        if thread.name.startswith("unified-cache-storage"):
            thread.join()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
