"""Once the pools are full, the default policy lets window frees wait for the next eviction."""

import sys
from contextlib import contextmanager

import pytest
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import RECLAIMS_SHARED_MEMORY_BY_EVICT_FOR_ALLOC
from support.in_process.decode_server import decode_server
from support.in_process.host import serving_with_host
from support.in_process.points import prompt_point, with_margin
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.cache import reclaim
from unified_cache.core.tree import slots

register_cpu_ci(est_time=20, suite="unit")

POOLS = {"page": 16, "tokens": 4096, "window_tokens": 2048, "states": 40, "max_running": 4}
# SGLang's own checks of what is freed: whole pages, once, and windows before their partners.
STRICT = {"SGLANG_DEBUG_MEMORY_POOL": "1", "SGLANG_INVARIANT_CHECK": "2"}


@pytest.fixture(params=["swa", "swa+mamba"])
def shape(request):
    return request.param


def waiting(server):
    """FULL and window slots."""
    tier = server.engine.cache.contents.device
    return tier.backlog.size, tier.windows[0].backlog.size


def count_window_frees(server):
    allocator, calls = server.engine.allocator, []
    free = allocator.free_swa_segment
    allocator.free_swa_segment = lambda *args, **kw: (calls.append(args), free(*args, **kw))
    return calls


def fill(server):
    """Make an allocation evict, and then leave room and an empty backlog."""
    for _ in range(6):
        server.serve(text(768))
    server.evict(full=2048)


@contextmanager
def full_server(policy="adaptive", *, filled=True, **settings):
    with serving(policy=policy, **POOLS | settings) as server:
        if filled:
            fill(server)
        lock = server.hold(server.serve(text(64)).prompt)  # or the cache would be idle
        # SGLang's idle check, which knows of no lock without a request.
        server.engine.check_idle, check_idle = lambda: None, server.engine.check_idle
        yield server
        server.cache.unlock(lock)
        check_idle()


def test_nothing_waits_before_the_pools_have_been_full(shape):
    with full_server(shape=shape, filled=False) as server:
        server.serve(text(600), 10)
        assert waiting(server) == (0, 0)


def test_nothing_waits_in_an_idle_cache(shape):
    with serving(policy="adaptive", shape=shape, **POOLS) as server:
        fill(server)
        server.submit(text(600), 10)
        while not server.running:
            server.prefill()
        assert waiting(server)[1] > 0
        server.run()
        assert waiting(server) == (0, 0)


def test_nothing_waits_under_another_policy(shape):
    with full_server("lru", shape=shape) as server:
        server.serve(text(600), 10)
        assert waiting(server) == (0, 0)


def test_nothing_waits_on_a_decode_server(shape):
    """At page size 1, that of 0.5.23 allocates window slots without evicting for them."""
    with decode_server(shape=shape, **POOLS | {"page": 1}) as server:
        fill(server.scheduler)
        server.receive(text(600), 500)
        for _ in range(3):
            server.scheduler.decode(128)
            assert waiting(server) == (0, 0)


def test_nothing_waits_in_shared_memory_before_it_has_been_full(shape):
    with full_server(shape=shape, shared=True) as server:
        if RECLAIMS_SHARED_MEMORY_BY_EVICT_FOR_ALLOC:  # as a host load does
            server.engine.cache.evict_for_alloc(EvictParams(num_tokens=1))
        server.serve(text(600), 10)
        assert waiting(server) == (0, 0)


@pytest.mark.parametrize("window_tokens", [1024, 4096], ids=["windows_short", "kv_short"])
def test_waiting_changes_no_hit(shape, window_tokens, monkeypatch):
    def outcome():
        with full_server(shape=shape, window_tokens=window_tokens) as server:
            server.check = lambda: None
            hits = [request.hit for request in server.converse(150)]
            return hits, server.engine.cache.total_size()

    with_waiting = outcome()
    monkeypatch.setattr(reclaim, "_MOST_WAITING", 0)
    assert with_waiting == outcome()


def test_what_waits_is_evictable_and_goes_before_any_resume_point(shape):
    with full_server(shape=shape) as server:
        request, engine = server.serve(text(640), 10), server.engine
        (full, window), free = waiting(server), engine.free()
        point = prompt_point(server, 640)
        assert full == 640 - point + POOLS["page"]  # the output fills no page
        assert window > 512
        cached, evictable = engine.cache.total_size(), engine.evictable()

        server.evict(full=full, window=window)
        assert engine.cache.total_size() == cached
        assert engine.free() == (free.full + full, free.window + window, free.state)
        assert engine.evictable()[:2] == (evictable.full - full, evictable.window - window)
        assert server.serve(follow_up(request)).hit == point


def test_it_saves_most_of_the_allocators_window_frees(shape, monkeypatch):
    def frees():
        with full_server(shape=shape) as server:
            calls = count_window_frees(server)
            for _ in range(12):
                server.serve(text(700), 10)
        return len(calls)

    in_batches = frees()
    monkeypatch.setattr(reclaim, "_MOST_WAITING", 0)
    assert 0 < 2 * in_batches < frees()


@pytest.mark.parametrize(
    ("module", "limit", "value", "most"),
    [(reclaim, "_MOST_WAITING", 100, 100), (slots, "_MOST_PIECES", 3, 2 * 16)],
    ids=["slots", "pieces"],
)
def test_a_backlog_is_bounded_without_any_eviction(module, limit, value, most, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    with full_server(shape="swa") as server:
        sizes = []
        for _ in range(20):
            server.serve(text(5))
            sizes += waiting(server)
        assert most - POOLS["page"] < max(sizes) <= most


def test_a_row_that_is_freed_at_once_takes_its_waiting_windows_along(shape):
    with full_server(shape=shape, environment=STRICT) as server:
        request = server.submit(text(2000), 10)
        request.req.skip_radix_cache_insert = True
        server.prefill()
        cache, kv = server.engine.cache, request.req.kv
        cache.advance_unpublished_req(request.req)
        assert waiting(server)[1] > 0
        cache.free_kv_row(kv, [(0, 64), (64, kv.kv_allocated_len)])
        kv.kv_allocated_len = kv.kv_committed_len = 0
        assert waiting(server) == (0, 0)
        server.abort(request)


def test_a_load_rebinds_no_window_that_waits(shape):
    with serving_with_host("write_through", policy="adaptive", shape=shape, **POOLS) as server:
        fill(server)
        server.serve(with_margin(server, prompt := text(128)))
        server.link.finish()
        longer = server.submit(with_margin(server, prompt + text(128)), 500)
        server.prefill()
        server.decode(200)  # it has unlocked the window before, but holds the KV
        server.link.finish()
        tier = server.engine.cache.contents.device
        tier.drop(tier.match(server.engine.cache.pools.request_key(longer.req, 128))[0])
        assert waiting(server)[1] > 0
        assert server.serve([*prompt, *text(1)]).hit == 128


@pytest.mark.parametrize("model", [{"page": 1}, {"page": 16}, {"page": 64, "eagle": True}], ids=str)
def test_random_conversations_pass_sglangs_strictest_checks(shape, model):
    with full_server(shape=shape, environment=STRICT, **model) as server:
        check, seen = server.check, []
        server.check = lambda: (seen.append(waiting(server)[1]), check())
        assert sum(bool(request.hit) for request in server.converse()) >= 10
        assert sum(map(bool, seen)) > len(seen) / 4


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
