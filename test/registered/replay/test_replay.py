"""The in-process driver itself, and that its checks can fail."""

import os
import sys

import pytest
from sglang.srt.runtime_context import get_schedule
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import Scheduler, open_engine
from support.in_process.scheduler import SMALL, CheckedScheduler, follow_up, serving, text
from support.in_process.scheduler_oracle import Oracle
from unified_cache.replay.engine import LeakError
from unified_cache.replay.scheduler import StalledError
from unified_cache.replay.settings import SHAPES, Settings

register_cpu_ci(est_time=15, suite="unit")


@pytest.fixture
def server():
    """With no final check, for tests that do damage."""
    with open_engine(Settings(policy="lru", shape="swa+mamba", **SMALL)) as engine:
        yield CheckedScheduler(engine, Oracle(engine))


@pytest.mark.parametrize("shape", SHAPES)
def test_it_drives_the_stock_cache_too(shape):
    with serving(backend=None, policy="lru", shape=shape, page=64) as server:
        assert type(server.engine.cache).__module__.startswith("sglang.")
        assert server.serve(follow_up(server.serve(text(600), 110))).hit == 704


def test_shared_pools_are_rounded_down_to_whole_pages_too():
    def size(extra):
        sizes = {"tokens": 8192 + extra, "window_tokens": 4096 + extra}
        with open_engine(Settings(shape="swa+mamba", shared=True, page=64, **sizes)) as engine:
            return engine.cache.pools.shared_bytes()

    assert size(63) == size(0)


def test_closing_an_engine_restores_the_configuration(server):
    with serving(policy="lru", page=16, environment={"REPLAY_TEST": "1"}):
        assert (get_schedule().page_size, os.environ["REPLAY_TEST"]) == (16, "1")
    assert (get_schedule().page_size, os.environ.get("REPLAY_TEST")) == (1, None)


@pytest.mark.parametrize(
    ("buffer", "fault"), [("full", "FULL KV"), ("window", "SWA"), ("states", "state")]
)
def test_the_oracle_finds_wrong_contents(server, buffer, fault):
    first = server.serve(text(128))
    getattr(server.model, buffer).add_(1)
    with pytest.raises(AssertionError, match=f"wrong {fault}"):
        server.serve(follow_up(first))


def test_a_lost_slot_is_found(server):
    server.engine.allocator.alloc(1)
    with pytest.raises(AssertionError, match=r"lost \[1\]"):
        server.check()
    for check in (server.engine.check_idle, server.engine.drain):
        with pytest.raises(LeakError):
            check()


def test_a_slot_with_two_owners_is_found(server):
    server.serve(text(128))
    server.engine.rows.mamba_allocator.free(server.engine.cache.all_mamba_values_flatten())
    with pytest.raises(AssertionError, match=r"mamba pages: lost \[\], owned twice \[\d+\]"):
        server.check()


def test_decoding_short_of_memory_slows_down_and_then_retracts():
    with open_engine(Settings(policy="lru", **SMALL)) as engine:
        scheduler = Scheduler(engine, Oracle(engine))
        first, second = (scheduler.submit(text(50), text(50)) for _ in range(2))
        scheduler.prefill()
        taken = engine.allocator.alloc(engine.free().full - 8)
        assert scheduler.decode(16) == 4
        scheduler.decode(16)
        assert (scheduler.running, scheduler.waiting) == ([first], [second])
        engine.allocator.free(taken)
        scheduler.run()
        engine.drain()


def test_a_request_that_cannot_fit_is_an_error_and_no_endless_loop():
    with open_engine(Settings(policy="lru", page=16, tokens=64)) as engine:
        scheduler = Scheduler(engine)
        with pytest.raises(ValueError, match="longer than 64"):
            scheduler.submit(text(64), text(1))
        scheduler.submit(text(60), text(4))
        with pytest.raises(StalledError, match="Make the pools larger"):
            scheduler.run()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shape": "ssm"}, "unknown shape 'ssm'"),
        ({"page": 0}, "page is 0"),
        ({"shape": "swa", "window_tokens": 8}, "window_tokens is 8"),
        ({"shape": "mamba", "strategy": "no_buffer"}, "needs page 1"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings(**settings)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
