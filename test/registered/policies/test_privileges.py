"""A client has no power over others unless the operator grants it, and keeps it only by use."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import GRANTED, NOT_GRANTED
from support.in_process.hints import check_hints, flood, outcomes, release, resumes, retain
from support.in_process.scheduler import follow_up, text
from support.in_process.traffic import traffic

register_cpu_ci(est_time=8, suite="unit")

POOLS = {"tokens": 4096, "window_tokens": 4096, "states": 40, "page": 16, "window": 64}
PRIVILEGES = {"priority": {"priority": 1}, "retain": retain(3600)}
each_privilege = pytest.mark.parametrize("fields", PRIVILEGES.values(), ids=PRIVILEGES)


def others_hits(environment, fields, rounds, **settings):
    """One client sends 20 prompts and leaves. Of 16 users, how many then hit in each round."""
    with traffic(None, environment=environment, **POOLS | settings) as server:
        server.serve(text(40))
        flood(server, 20, **fields)
        turns, hits = [server.serve(text(144)) for _ in range(16)], []
        for _ in range(rounds):
            turns = [server.serve(follow_up(turn, 15)) for turn in turns]
            hits.append(sum(turn.hit >= 64 for turn in turns))
        check_hints(server.engine.cache.contents)
        return hits


@pytest.mark.parametrize(
    "fields",
    [*PRIVILEGES.values(), {"priority": -1}, release()],
    ids=[*PRIVILEGES, "low", "release"],
)
def test_by_default_nothing_that_a_client_sends_costs_others_a_hit(fields):
    assert others_hits(NOT_GRANTED, fields, 2) == [16, 16]


@each_privilege
@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_a_client_that_has_left_loses_its_privilege_as_others_miss(fields, shape):
    hits = others_hits(GRANTED, fields, 4, shape=shape)
    print(f"of 16 users, these hit in each round: {hits}")
    assert hits[-1] == 16
    assert 4 * 16 - sum(hits) <= 24  # a round and a half


@each_privilege
def test_a_conversation_that_has_come_back_keeps_it_longer(fields):
    with traffic(None, **POOLS) as server:
        server.serve(text(40))
        returned = server.serve(follow_up(server.serve(text(900), **fields)), **fields)
        left = server.serve(text(900), **fields)
        for _ in range(3):  # users who do not fit, and whom the policy does not know yet
            for turn in [server.serve(text(260)) for _ in range(16)]:
                server.serve(follow_up(turn))
        assert outcomes(server).get("lapsed") == (1 if "kv_hints" in fields else None)
        assert (resumes(server, returned), resumes(server, left)) == (True, False)


def test_a_priority_that_has_gone_outranks_nothing():
    """Or all others would have half of the store's queue for good."""
    with traffic(None, **POOLS) as server:
        for priority in 0, 1:
            server.serve(text(260), priority=priority)
        server.engine.drain()
        server.serve(text(260))
        contents = server.engine.cache.contents
        (node,) = contents.device.tree.nodes()
        assert not contents.priorities.is_outranked(node)


@pytest.mark.parametrize(
    ("policy", "server_args", "environment", "counts"),
    [
        (None, {}, {}, False),
        (None, {"enable_priority_scheduling": True}, {}, True),
        (None, {"enable_priority_scheduling": True}, {"UNIFIED_CACHE_PRIORITY": "0"}, False),
        (None, {}, {"UNIFIED_CACHE_PRIORITY": "1"}, True),
        ("priority", {}, {}, True),
        (None, {}, {"UNIFIED_CACHE_EVICTION_POLICY": "priority"}, True),
        (None, {"radix_eviction_policy": "priority"}, {}, False),  # as SGLang does for Qwen3-VL
    ],
)
def test_who_lets_priority_count(policy, server_args, environment, counts, caplog):
    settings = {"server_args": server_args, "environment": NOT_GRANTED | environment, **POOLS}
    with traffic(policy, **settings) as server:
        turn = server.serve(text(260), priority=9)
        flood(server, priority=1)
        assert resumes(server, turn) == counts
    assert caplog.text.count("set UNIFIED_CACHE_PRIORITY=1") == (not counts and not environment)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
