"""Public reports of one tenant being served from another's cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import with_margin
from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=10, suite="unit")

PAIRS = (None, "a"), (None, "b"), ("a", None), ("a", "bc"), ("ab", "c"), (None, None)
TENANTS = [{"extra_key": key, "cache_salt": salt} for key, salt in PAIRS]
pytestmark = pytest.mark.parametrize("shape", ["swa", "swa+mamba"])


@pytest.mark.parametrize("chunk", [1024, 128])
def test_namespaces_that_join_to_the_same_string_stay_apart(policy, shape, chunk):
    """https://github.com/sgl-project/sglang/pull/30827
    https://github.com/sgl-project/sglang/pull/25351
    https://github.com/sgl-project/sglang/issues/37160
    """
    with serving(policy=policy, shape=shape, page=16, chunk=chunk) as server:
        prompt, output = with_margin(server, text(330)), text(80)
        for tenant in TENANTS:
            request = server.submit(prompt, output, **tenant)
            while request not in server.running:
                server.prefill()
            server.decode(70)
            server.retract(request)
            server.run()
            assert request.hit == 0
        assert [server.serve(prompt, **tenant).hit for tenant in TENANTS] == [320] * 6


def test_what_one_tenant_taught_the_cache_places_no_checkpoint_for_another(policy, shape):
    """The history outlives eviction and tells where prompts fork, so it has namespaces too."""
    with serving(policy=policy, shape=shape, page=16, chunk=1024) as server:
        shared, hits = text(320), []
        for tenant in TENANTS:
            hits.append([server.serve(shared + text(300), **tenant).hit for _ in range(3)])
            server.engine.drain()
        assert hits == [[0, 0, 320]] * 6


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
