"""The series that the cache adds to SGLang's, as Prometheus sees them."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.exporting import exporting, read
from support.in_process.points import with_margin
from support.in_process.scheduler import text
from support.in_process.traffic import show_unused_chunk_ends
from unified_cache.metrics import monitor, series

register_cpu_ci(est_time=12, suite="unit")


def test_an_eviction_shows_its_age_and_what_was_pruned(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(series, "monotonic", lambda: now[0])
    with exporting() as server:
        for wait in (100, 5):
            server.serve(text(128))
            server.publish()
            now[0] += wait
        server.evict(state=2)
        server.publish()
        ages = "unified_cache_eviction_age_seconds"
        assert read(f"{ages}_sum", pool="state") == 105 + 5
        buckets = [read(f"{ages}_bucket", le=bound) for bound in ("3.0", "10.0", "60.0", "120.0")]
        assert buckets == [0, 1, 1, 2]
        assert read("unified_cache_pruned_tokens_total") == read("evicted_tokens_total") == 256
        assert read("eviction_duration_seconds_count") == 1


def test_the_counts_are_there_when_the_last_request_ends_and_outlast_a_flush():
    with exporting() as server:
        prompt = text(70)
        for _ in range(2):
            server.serve(prompt)
            server.serve(prompt)
            server.flush()
        assert read("unified_cache_hit_tokens_total") == 2 * 64
        assert read("unified_cache_miss_tokens_total", reason="never_seen") == 2 * 69


def skipped(server):
    server.publish()
    name = "unified_cache_skipped_checkpoints_total"
    return [read(name, cause=cause) for cause in ("no_room", "declined")]


def test_checkpoints_that_find_no_free_state_are_counted():
    with exporting(states=4, max_running=1) as server:
        lock = server.hold(server.serve(text(64)).prompt)
        server.serve(text(3 * 256 + 64), 2)  # it takes the other three states, for four chunks
        server.cache.unlock(lock)
        assert skipped(server) == [4, 0]


def test_checkpoints_that_the_policy_declines_are_counted():
    with exporting("adaptive") as server:
        show_unused_chunk_ends(server)
        before = skipped(server)[1]
        server.serve(text(64))
        server.evict(state=1)  # none is declined unless a pool has been short
        server.serve(with_margin(server, text(24 * 256 - 64)))  # in 24 chunks
        points = server.engine.evictable().state
        assert 0 < points < 24
        assert skipped(server) == [0, before + 24 - points]


def test_the_other_ranks_count_no_request(monkeypatch):
    monkeypatch.setattr(monitor, "_leads_its_replica", lambda _: False)
    with exporting() as server:
        server.serve(text(128))
        server.evict(full=128)
        server.publish()
        assert read("unified_cache_miss_tokens_total") == 0
        assert read("evicted_tokens_total") == 128


def test_old_moments_are_thinned_but_keep_their_age():
    calendar = series._Calendar()
    for second in range(20_000):
        calendar.note(second, second)
    assert len(calendar._moments) <= series._MOST_MOMENTS
    for second in (0, 5000, 19_000):
        assert 20_000 - calendar.time_of(second) == pytest.approx(20_000 - second, rel=0.05)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
