"""On shared memory, the default policy gives up what saves the least per byte, from any pool."""

import sys
from collections import Counter

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import with_margin
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.traffic import make_lru_miss, show_unused_chunk_ends, traffic
from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.slots import FULL
from unified_cache.sizing.rule import Sizes

register_cpu_ci(est_time=20, suite="unit")

# A snapshot takes as much as 512 tokens of KV.
MODELS = {
    "state": {"shape": "mamba", "slot_bytes": Sizes(1, 0, 512), "states": 16},
    "window": {"shape": "swa", "slot_bytes": Sizes(1, 8), "window": 64, "window_tokens": 1024},
}
SHARED = {"shared": True, "page": 64, "chunk": 256, "max_running": 1, "tokens": 16384}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param | SHARED


@pytest.mark.parametrize(
    "real",
    [
        *(Sizes(20480, 204800, 0), Sizes(5760, 49920, 0), Sizes(15360, 1000, 24_007_680)),
        Sizes(256, 256, 300),  # a state that is hardly larger than a token
    ],
)
def test_a_replay_trades_at_the_models_rates(real):
    shape = "swa+mamba" if real.states else "swa"
    pools = {"slot_bytes": real, "tokens": 4096, "states": 8, "context": 2048}
    with traffic(None, shape=shape, shared=True, **pools) as server:
        token, state, window = server.engine.cache.pools.slot_bytes()
    assert window / token == pytest.approx(real.window_tokens / real.tokens, rel=0.01)
    assert state / token == pytest.approx(real.states / real.tokens, rel=0.01)


@pytest.mark.parametrize(("policy", "hit"), [(None, 1024), ("lru", 0)])
def test_a_long_prompt_outlasts_newer_ones_that_are_mostly_snapshot(model, policy, hit):
    with traffic(policy, **model | {"tokens": 4096, "chunk": 2048}) as server:
        make_lru_miss(server)
        long = server.serve(with_margin(server, text(1025)))
        shorts = [server.serve(text(65)) for _ in range(24)]
        assert server.engine.evictable().full < 1024 + 64 * len(shorts), "nothing was evicted"
        assert server.serve(follow_up(long)).hit == hit


def test_in_lrus_order_a_running_request_keeps_the_point_at_its_prompts_end(model):
    """The snapshot frees next to nothing, and without it all of the prompt's KV is lost."""
    with traffic(None, **model | {"tokens": 4096, "max_running": 2, "chunk": 2048}) as server:
        slow = server.submit(with_margin(server, text(1025)), text(100))
        for _ in range(40):
            server.submit(text(129), text(1))
            while server.prefill():
                pass
        server.run()
        assert server.serve([*slow.prompt, *text(8)]).hit == 1024


def test_kv_is_paid_for_by_snapshots_that_save_little(model):
    with traffic(None, **model | {"chunk": 2048}) as server:
        make_lru_miss(server)
        firsts, lasts = [], []
        for _ in range(12 if model["shape"] == "mamba" else 9):
            firsts.append(server.serve(text(65)))
            lasts.append(server.serve(with_margin(server, follow_up(firsts[-1], 1024))))
        points = server.engine.cache.contents.device.tree.nodes
        depths = Counter(node.end for node in points() if node.resumable)
        assert depths[1088] == len(lasts)
        assert depths[64] < len(firsts)


def test_the_last_victim_of_any_pool_is_the_bar_for_chunk_ends(model):
    def declined(tokens):
        with traffic(None, **model | {"tokens": tokens}) as server:
            show_unused_chunk_ends(server)
            for _ in range(80):
                server.serve(text(193))
            counters = server.engine.cache.monitor.counters
            before = counters.declined
            server.serve(text(2049))
            return counters.declined - before

    assert declined(8192) > declined(1 << 17) == 0


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_evicted_states_become_checkpoints_without_the_allocator(shape, monkeypatch):
    pools = {"tokens": 8192, "window_tokens": 4096, "states": 200, "slot_bytes": Sizes(1, 1, 16)}
    pools["context"] = 4096
    with serving(policy=None, shape=shape, shared=True, page=16, max_running=2, **pools) as server:
        server.submit(text(70), 3000)  # an idle cache keeps no spares
        reclaimer, spares = server.engine.cache.contents.reclaimer, []
        take = reclaimer.take_spare_state
        monkeypatch.setattr(
            reclaimer, "take_spare_state", lambda: spares.append(take()) or spares[-1]
        )
        turns = []
        for _ in range(200):
            turns.append(server.submit(text(65), 2))
            server.prefill()
            server.decode(1)
            turns.append(server.submit(follow_up(turns[-1], 20), 2))
            server.prefill()
            server.decode(1)
        assert all(turn.hit == 64 for turn in turns[1::2])
        assert sum(slot is not None for slot in spares) >= 10


def test_the_unused_end_of_a_row_is_freed_with_the_next_eviction():
    pools = {"tokens": 8192, "states": 200, "slot_bytes": Sizes(1, 0, 16), "context": 4096}
    with serving(policy=None, shape="mamba", shared=True, max_running=2, **pools) as server:
        server.submit(text(70), 3000)  # an idle cache frees at once
        backlog, waited = server.engine.cache.contents.device.backlog, 0
        for _ in range(200):
            server.submit(text(66), 2)
            server.prefill()
            before = backlog.size
            server.decode(1)
            waited += backlog.size > before
        assert 50 < waited < 150  # not until the memory has been full


def test_no_awaited_point_goes_while_what_waits_would_do():
    pools = {"tokens": 8192, "states": 200, "slot_bytes": Sizes(1, 0, 16), "context": 4096}
    with serving(policy=None, shape="mamba", shared=True, max_running=2, **pools) as server:
        server.submit(text(70), 3000)
        contents, served = server.engine.cache.contents, 0
        device = contents.device
        while served < 200 or not 0 < device.backlog.size < 16:
            served += 1
            server.submit(text(66), 2)
            server.prefill()
            server.decode(1)
        points = [node for node in device.tree.nodes() if node.resumable]
        for point in points:
            device.protections.add(point, Protection.QUEUED)
        contents.evictor.evict([(FULL, 1)], lambda: not device.backlog)
        assert all(point.resumable for point in points)
        for point in points:
            device.protections.add(point, Protection.QUEUED, -1)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
