"""Public reports of requests that a small window pool never admits.

Admission is SGLang's, but it spends what the cache calls evictable, and cannot have what it locks.
"""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import Scheduler, open_engine
from support.in_process.points import prompt_point
from support.in_process.scheduler import SMALL, follow_up, serving, text
from unified_cache.replay.settings import Settings

register_cpu_ci(est_time=10, suite="unit")

MODEL = {"window": 128, "page": 256, "tokens": 1 << 16}
CROWDED = {"window": 256, "window_tokens": 1536, "page": 16, "chunk": 512}
pytestmark = pytest.mark.parametrize("shape", ["swa", "swa+mamba"])


def assert_served_without_retraction(server, *requests):
    """`run` raises as soon as nothing runs and nothing can be admitted."""
    server.run()
    assert [(r.remaining, r.req.retracted_stain) for r in requests] == [(0, False)] * len(requests)


def test_a_prompt_nearly_as_long_as_the_pool_does_not_block_the_queue(policy, shape):
    """https://github.com/sgl-project/sglang/issues/31205"""
    with serving(policy=policy, shape=shape, window_tokens=20_992, chunk=32_768, **MODEL) as server:
        requests = server.submit(text(20_742), 10), server.submit(text(20), 10)
        assert_served_without_retraction(server, *requests)


def test_a_cached_window_is_not_charged_twice(policy, shape):
    """https://github.com/sgl-project/sglang/pull/32379"""
    pools = {"window": 1024, "window_tokens": 2048 + 128, "page": 16, "chunk": 512}
    with serving(policy=policy, shape=shape, schedule="lpm", **pools) as server:
        second = server.submit(follow_up(server.serve(text(1536))), 10)
        assert_served_without_retraction(server, second)
        assert second.hit == prompt_point(server, 1536)


def test_a_prefill_is_not_starved_by_its_own_chunks(policy, shape):
    """https://github.com/sgl-project/sglang/pull/36458"""
    with serving(policy=policy, shape=shape, window_tokens=13_056, chunk=8192, **MODEL) as server:
        requests = server.submit(text(30_000), 10), server.submit(text(20), 10)
        assert_served_without_retraction(server, *requests)


def test_under_passing_pressure_a_request_waits_and_forces_no_retraction(policy, shape):
    """https://github.com/sgl-project/sglang/pull/32700"""
    with serving(policy=policy, shape=shape, **CROWDED) as server:
        requests = [server.submit(text(400), 10) for _ in range(6)]
        while server.prefill():
            pass
        assert server.running and server.waiting
        assert_served_without_retraction(server, *requests)


def test_long_outputs_are_retracted_under_stock_too(policy, shape):
    """SGLang admits as many as fit now, and their windows then grow by up to 128 tokens each.

    So long outputs do force retractions. The count follows how many happened to fit, and in other
    pools than this one either cache may have one or two more.
    """

    def retractions(scheduler):
        requests = [scheduler.submit(text(400), text(100)) for _ in range(6)]
        scheduler.run()
        return sum(request.req.retracted_stain for request in requests)

    with open_engine(Settings(backend=None, shape=shape, **SMALL | CROWDED)) as engine:
        stock = retractions(Scheduler(engine))
    assert stock > 0
    with serving(policy=policy, shape=shape, **CROWDED) as server:
        assert retractions(server) <= stock


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
