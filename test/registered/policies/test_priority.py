"""The default policy evicts by a request's `priority` first, in SGLang's sense of high and low."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.hints import check_hints, flood, resumes
from support.in_process.host import serving_with_host
from support.in_process.scheduler import follow_up, text
from support.in_process.storage import serving_with_puppet
from support.in_process.traffic import traffic
from unified_cache.replay.host import WRITE_POLICIES
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=20, suite="unit")

POOLS = {"tokens": 4096, "window_tokens": 1536, "states": 24, "page": 16, "window": 64}
LAYOUTS = [*({"shape": shape} for shape in SHAPES), {"shape": "swa+mamba", "shared": True}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("lowest_first", "high", "low"),
    [(False, 5, None), (False, 0, -3), (True, 0, 7), (False, 1, -sys.maxsize - 1)],
)
def test_a_high_priority_outlasts_a_flood_of_a_lower(layout, lowest_first, high, low):
    server_args = {"schedule_low_priority_values_first": lowest_first}
    with traffic(None, server_args=server_args, **POOLS | layout) as server:
        first = server.serve(text(260), priority=high)  # before any priority differs
        lesser = server.serve(text(260), priority=low)
        second = server.serve(text(260), priority=high)
        flood(server, priority=low)
        check_hints(server.engine.cache.contents)
        assert [resumes(server, turn) for turn in (first, second, lesser)] == [True, True, False]


def test_three_priorities_go_in_order():
    with traffic(None, shape="swa+mamba", **POOLS) as server:
        turns = {priority: server.serve(text(260), priority=priority) for priority in (2, 3, 1)}
        flood(server, 3, priority=0)
        device, gone = server.engine.cache.contents.device, []
        device.on_drop.append(lambda _, node, __: gone.append(node.tokens[:8]))
        server.engine.drain()
        heads = {turn.prompt[:1].tobytes(): priority for priority, turn in turns.items()}
        assert [heads[head] for head in gone if head in heads] == [1, 2, 3]


def test_a_prefix_has_the_highest_priority_that_has_used_it():
    with traffic(None, shape="swa+mamba", **POOLS) as server:
        turn = server.serve(text(256), priority=0)
        for priority in 9, 0:
            server.serve(follow_up(turn), priority=priority)
        flood(server, priority=1)
        assert resumes(server, turn)


def test_another_policy_ignores_it():
    with traffic("lru", **POOLS) as server:
        turn = server.serve(text(260), priority=9)
        flood(server, priority=0)
        assert not resumes(server, turn)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cache_full_of_high_priority_still_hits_for_a_lower(shape):
    with traffic(None, shape=shape, **POOLS) as server:
        flood(server, priority=9)
        turn = server.serve(text(130), priority=0)
        server.serve(text(70), priority=0)
        assert resumes(server, turn)


def test_earlier_turns_of_high_priority_leave_their_states_to_others():
    """Ten conversations need ten states of the 24, whatever their priorities."""
    with traffic(None, shape="mamba", **POOLS | {"tokens": 1 << 15}) as server:
        turns = [server.serve(text(150), priority=number % 2) for number in range(10)]
        hits = {0: 0, 1: 0}
        for _ in range(20):
            for number, last in enumerate(turns):
                turns[number] = server.serve(follow_up(last, 64), priority=number % 2)
                hits[number % 2] += turns[number].hit >= len(last.prompt) - 64
        assert hits[1] == 100
        assert hits[0] >= 90


def test_a_priority_lapses_if_nobody_comes_back():
    with traffic(None, **POOLS | {"tokens": 1024}) as server:
        turn = server.serve(text(260), priority=9)
        flood(server, 4 * 40, priority=0)
        assert not resumes(server, turn)


@pytest.mark.parametrize("write_policy", WRITE_POLICIES)
def test_the_host_honours_it(write_policy):
    pools = POOLS | {"tokens": 1024, "window_tokens": 768, "states": 12}
    with serving_with_host(write_policy, 4, shape="swa+mamba", **pools) as server:

        def two_turns(priority):
            first = server.serve(text(260), priority=priority)
            return server.serve(follow_up(first), priority=priority)

        turns = [two_turns(priority) for priority in (0, 5, 5, 5, 5, 5)]
        server.engine.drain()
        for _ in range(24):
            two_turns(0)
        hits = [server.host.resumes_at(follow_up(turn)) for turn in turns]
        assert hits[0] == 0 and min(hits[1:]) >= 192


def test_a_slow_store_keeps_room_in_its_queue_for_the_highest():
    with serving_with_puppet("best_effort", policy=None, **POOLS) as server:

        def queued_after(priority):
            server.submit(text(260), priority=priority)
            while server.unfinished:  # the store's workers never get a turn
                server.prefill()
            return len(server.engine.cache.contents.storage.backups.queue)

        *_, full, still, more = map(queued_after, [5, *[0] * 20, 5])
        assert 0 < full == still < more


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
