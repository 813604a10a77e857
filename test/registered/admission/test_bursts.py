"""Requests that arrive together with one cold prefix compute it once."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import WITHOUT_ADMISSION
from support.in_process.scheduler import serving, text
from unified_cache.admission.bursts import MOST_LEADERS
from unified_cache.cache.checkpoint import Planner
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=8, suite="unit")

SHARED = 192


def server_with(**settings):
    return serving(policy="adaptive", **{"shape": "swa+mamba", "chunk": 1024} | settings)


def burst(server, prefix, tails, **fields):
    return [server.submit(prefix + text(tail), 3, **fields) for tail in tails]


def hits(server, requests):
    server.run()
    return [request.hit for request in requests]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("settings", [{}, {"page": 16}, {"chunk": 128}, {"eagle": True}], ids=str)
def test_followers_resume_where_they_leave_the_leader(shape, settings):
    is_bigram = "eagle" in settings and "mamba" not in shape
    with server_with(shape=shape, **settings) as server:
        requests = burst(server, text(SHARED + is_bigram), [150, 90, 20, 130])
        assert hits(server, requests) == [0, SHARED, SHARED, SHARED]


@pytest.mark.parametrize("shape", SHAPES[1:])
@pytest.mark.parametrize("shared", [False, True])
def test_samples_of_one_prompt_compute_it_once(shape, shared):
    with server_with(shape=shape, shared=shared) as server:
        requests = burst(server, text(SHARED + 1), [0] * 4)
        assert hits(server, requests) == [0, SHARED, SHARED, SHARED]


def test_the_variable_turns_it_off():
    with server_with(environment=WITHOUT_ADMISSION) as server:
        assert hits(server, burst(server, text(SHARED), [20] * 4)) == [0] * 4


def test_nobody_waits_to_save_less_than_a_batch_costs():
    with server_with(shape="full") as server:
        requests = burst(server, text(40), [20] * 4)
        assert server.prefill() == requests


def test_the_checkpoint_goes_where_it_saves_most():
    with server_with() as server:
        system = text(64)
        group = burst(server, system + text(SHARED), [10] * 3)
        others = burst(server, system, [100] * 4)
        assert server.prefill()[:2] == [group[0], others[0]]
        assert hits(server, group) == [0, 64 + SHARED, 64 + SHARED]


def test_tenants_do_not_wait_for_each_other():
    with server_with() as server:
        prompt = text(SHARED + 1)
        requests = [server.submit(prompt, cache_salt=salt) for salt in "abc"]
        assert server.prefill() == requests


def test_an_unrelated_request_goes_with_the_leader_unless_it_would_hold_up_the_followers():
    with server_with() as server:
        leader, *followers = burst(server, text(SHARED), [10] * 3)
        short, long = server.submit(text(30)), server.submit(text(3000))
        assert server.prefill() == [leader, short]
        assert server.prefill() == [*followers, long]


def test_no_lower_priority_passes_a_follower():
    with server_with(server_args={"enable_priority_scheduling": True}) as server:
        leader, *followers = burst(server, text(SHARED), [10] * 3, priority=1)
        other = server.submit(text(30), priority=0)
        assert server.prefill() == [leader]
        assert server.prefill() == [*followers, other]


def test_followers_go_on_when_their_leader_is_aborted():
    with server_with(chunk=128) as server:
        leader, *followers = burst(server, text(2 * SHARED), [10] * 3)
        server.prefill()
        server.abort(leader)
        assert hits(server, followers)[1] == 2 * SHARED


def test_a_follower_gives_up_on_leaders_whose_checkpoints_fail(monkeypatch):
    monkeypatch.setattr(Planner, "plan", lambda *_: ())
    with server_with(chunk=2048) as server:
        burst(server, text(SHARED), [10] * 7)
        assert [len(server.prefill()) for _ in range(MOST_LEADERS + 1)] == [1, 1, 5]


def test_without_tracked_states_nobody_waits():
    with server_with(strategy="no_buffer") as server:
        requests = burst(server, text(SHARED), [10] * 3)
        assert server.prefill() == requests


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
