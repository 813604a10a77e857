"""A decode server parks a request in the host pools, and it resumes with all that it had."""

import sys
from contextlib import nullcontext

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.decode_server import HOST_POOL, decode_server
from support.in_process.scheduler import follow_up, text
from unified_cache.replay.settings import SHAPES
from unified_cache.settings import StartupError

register_cpu_ci(est_time=15, suite="unit")


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_request_resumes_after_another_has_used_its_slots(shape, page):
    with decode_server(shape=shape, page=page, window=20, server_args=HOST_POOL) as server:
        empty = server.free_host_slots()
        request = server.receive(text(100), 200)
        for steps in (0, 12, 1, 64, 64):
            if steps:
                server.scheduler.decode(steps)
            assert server.park(request)
            assert all(now < was for now, was in zip(server.free_host_slots(), empty, strict=True))
            server.scheduler.evict(full=8192)
            assert not any(server.engine.used())
            other = server.receive(text(300), 30)
            server.scheduler.decode(other.remaining)
            server.resume(request)
            assert server.free_host_slots() == empty
        server.scheduler.run()
        assert server.serve(follow_up(request, 50), 2).hit >= 256


def test_a_backup_that_does_not_fit_takes_nothing():
    small = HOST_POOL | {"hicache_ratio": 0.1}
    with decode_server(shape="swa+mamba", server_args=small) as server:
        empty = server.free_host_slots()
        assert not server.park(server.receive(text(empty[0] + 1), 5))
        assert server.free_host_slots() == empty


def test_a_discarded_backup_returns_its_slots():
    with decode_server(shape="swa+mamba", server_args=HOST_POOL) as server:
        empty, request = server.free_host_slots(), server.receive(text(100), 5)
        backup = server.cache.backup_kv_cache(request.req)
        assert server.free_host_slots() != empty
        server.cache.discard_kv_cache_backup(backup)
        assert server.free_host_slots() == empty


def test_pools_for_retraction_hold_no_prefixes():
    """SGLang polls for copies only under --enable-hierarchical-cache, so locks would stay."""
    with decode_server(server_args=HOST_POOL) as server:
        empty = server.free_host_slots()
        server.serve(text(100), 5)
        assert server.free_host_slots() == empty
        assert not any(server.engine.protected())


def test_a_backup_evicts_prefixes_from_the_host_tier():
    both = HOST_POOL | {"enable_hierarchical_cache": True, "hicache_ratio": 1}
    with decode_server(shape="mamba", tokens=1024, server_args=both) as server:
        for _ in range(4):
            server.serve(text(250), 10)
            server.engine.link.finish()
        assert server.free_host_slots()[0] < 500
        request = server.receive(text(500), 5)
        assert server.park(request)
        server.resume(request)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({}, None),
        ({"disable_overlap_schedule": False}, None),
        ({"enable_linear_replayssm": True}, "ReplaySSM"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_at_start_up(setting, cause):
    with (
        pytest.raises(StartupError, match=cause) if cause else nullcontext(),
        decode_server(shape="mamba", server_args=HOST_POOL | setting) as server,
    ):
        server.cache.validate_retraction_host_capacity()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
