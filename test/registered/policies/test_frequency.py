"""The frequency policy, whose counts outlive eviction, against lru. Each orders all three pools."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=15, suite="unit")

EVERY_POOL = pytest.mark.parametrize("pool", ["full", "window", "state"])


def store(server, prefix, reuses=0, **fields):
    server.serve(prefix, **fields)
    for _ in range(reuses):
        assert server.serve(prefix + text(5), **fields).hit == len(prefix)


@EVERY_POOL
@pytest.mark.parametrize(("policy", "left"), [("frequency", (64, 0)), ("lru", (0, 64))])
def test_often_against_recently(pool, policy, left):
    with serving(policy=policy, shape="swa+mamba") as server:
        often, recently = text(64), text(64)
        store(server, often, reuses=3)
        store(server, recently, reuses=1)
        server.evict(**{pool: 1})
        assert (server.cached(often), server.cached(recently)) == left


@EVERY_POOL
def test_of_equal_counts_the_least_recent_goes(pool):
    with serving(policy="frequency", shape="swa+mamba") as server:
        first, second = text(64), text(64)
        store(server, first)
        store(server, second, reuses=1)
        server.serve(first + text(5))
        server.evict(**{pool: 1})
        assert (server.cached(first), server.cached(second)) == (64, 0)


@EVERY_POOL
def test_a_count_survives_eviction_and_the_reuse_of_its_slots(pool):
    with serving(policy="frequency", shape="swa+mamba", tokens=512, states=8) as server:
        hot, warm = text(64), text(64)
        store(server, hot, reuses=4)
        server.engine.drain()
        for _ in range(10):
            server.serve(text(64))
        server.engine.drain()
        store(server, hot)
        store(server, warm, reuses=2)
        server.evict(**{pool: 1})
        assert (server.cached(hot), server.cached(warm)) == (64, 0)


def test_a_count_does_not_pass_to_another_namespace():
    with serving(policy="frequency", shape="mamba") as server:
        hot, warm = text(64), text(64)
        store(server, hot, reuses=4)
        server.engine.drain()
        store(server, warm, reuses=1)
        store(server, hot, cache_salt="other")
        server.evict(state=1)
        assert (server.cached(hot, cache_salt="other"), server.cached(warm)) == (0, 64)


@pytest.mark.parametrize(("policy", "hit"), [("frequency", 128), ("lru", 0)])
def test_a_scan_of_one_off_prompts(policy, hit):
    with serving(policy=policy, shape="mamba", states=8) as server:
        hot = text(128)
        store(server, hot, reuses=2)
        for _ in range(12):
            server.serve(text(128))
        assert server.serve(hot + text(5)).hit == hit


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
