"""Cold requests wait while the cache is thrashing, and only then, and never for ever."""

import logging
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.engine import WITHOUT_ADMISSION
from support.in_process.exporting import exporting, read
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.storage import serving_with_storage
from unified_cache.admission.line import MOST_PASSES
from unified_cache.admission.thrashing import Thrashing
from unified_cache.core.history.attempt import Attempt
from unified_cache.engine import flags
from unified_cache.engine.request import RequestNotes, notes_of
from unified_cache.metrics import explanation, holds
from unified_cache.replay.host import host_tier
from unified_cache.replay.scheduler import Model

register_cpu_ci(est_time=12, suite="unit")

LENGTH = 250
POOLS = {"shape": "full", "tokens": 2048, "max_running": 16, "chunk": 512}


def server_with(start=serving, **settings):
    return start(policy="adaptive", model=lambda _: Model(), **POOLS | settings)


def thrash(server):
    """Send a prompt again and again after it has been evicted, and return it."""
    prompt = text(5 * LENGTH)
    for _ in range(4):
        server.serve(prompt, priority=1)
        server.engine.drain()
        if server.engine.cache.contents.host:
            server.engine.cache.evict_host(1 << 20)
    return prompt


@contextmanager
def crowded(is_thrashing=True, **settings):
    """Yield a server that has most of its memory pinned, and a finished turn that it still has."""
    with server_with(**settings) as server:
        prompt = thrash(server) if is_thrashing else text(5 * LENGTH)
        earlier = server.serve(text(LENGTH), priority=1)
        server.submit(prompt, 100, priority=1)
        while not server.running:
            server.prefill()
        yield server, earlier


def agents(server, count, turns):
    """Each sends its next turn once two others have been answered. Return the tokens computed."""
    paused, requests, live = [text(LENGTH) for _ in range(count)], [], []
    while len(requests) < turns:
        while len(paused) > 2:
            live.append(server.submit(paused.pop(0), 8))
            requests.append(live[-1])
        server.step()
        paused += [follow_up(each, 2) for each in live if not each.remaining]
        live = [each for each in live if each.remaining]
    server.run()
    return sum(len(request.prompt) - request.hit for request in requests)


@pytest.mark.parametrize(
    "settings",
    [{}, {"shape": "swa"}, {"shape": "mamba", "states": 96}, {"schedule": "lpm"}],
    ids=str,
)
def test_agents_that_do_not_fit_compute_less(settings):
    with server_with(**settings) as on:
        computed = agents(on, 12, 100)
    with server_with(**settings, environment=WITHOUT_ADMISSION) as off:
        assert computed < (1 if "schedule" in settings else 0.7) * agents(off, 12, 100)


def test_a_server_that_is_not_thrashing_admits_as_before():
    with crowded(is_thrashing=False) as (server, earlier):
        cold, warm = server.submit(text(LENGTH)), server.submit(follow_up(earlier))
        assert server.prefill() == [cold, warm]
        assert notes_of(cold.req).held_for is None


@pytest.mark.parametrize(
    "settings", [{}, {"shape": "mamba"}, {"shape": "swa", "shared": True, "window_tokens": 256}]
)
def test_a_warm_request_passes_a_cold_one_which_waits_for_room(settings):
    with crowded(**settings) as (server, earlier):
        cold, warm = server.submit(text(LENGTH)), server.submit(follow_up(earlier))
        assert server.prefill() == [warm]
        assert server.prefill() == []
        assert server.engine.cache.monitor.holds.in_line == 1
        server.decode()
        assert server.prefill() == [cold]
        assert server.engine.cache.monitor.holds.in_line == 0


@pytest.mark.parametrize("ahead", [1, 3])
def test_misses_count_on_arrival_if_the_queue_is_long(ahead):
    with server_with() as server:
        earlier = [server.serve(text(LENGTH)) for _ in range(12)]
        server.engine.drain()
        server.submit(text(7 * LENGTH + 100), 100)
        while not server.running:
            server.prefill()
        for _ in range(ahead):
            server.submit(text(LENGTH))
        for request in earlier:
            server.submit(follow_up(request))
            assert server.prefill() == []
            if ahead == 1:
                server.abort(server.waiting[-1])
        assert bool(server.engine.cache.monitor.holds.in_line) == (ahead > 1)


def test_a_request_that_counted_on_arrival_does_not_count_again():
    thrashing, notes, attempt = Thrashing(1 << 20), RequestNotes(), Attempt()
    attempt.length, attempt.limit, attempt.seen, attempt.once_cached = 1000, 1000, 300, 300
    for _ in range(3):
        thrashing.count(notes, attempt)
    assert not thrashing.is_on  # 300 were lost for 700 new ones
    attempt.once_cached = 400
    thrashing.count(notes, attempt)
    assert thrashing.is_on


def line_of(server):
    return server.engine.cache.contents.admission.gate._line


def test_an_evicted_prefix_counts_once_for_all_who_wait_for_it():
    with server_with() as server:
        prefix = server.serve(text(2 * LENGTH)).prompt
        server.engine.drain()
        server.submit(text(7 * LENGTH + 100), 100)
        while not server.running:
            server.prefill()
        for _ in range(12):
            server.submit([*prefix, *text(8)])
            assert server.prefill() == []
        assert not line_of(server).thrashing.is_on


def test_prompt_logprobs_are_no_sign_of_thrashing():
    with server_with() as server:
        prefix = server.serve(text(2 * LENGTH)).prompt
        for _ in range(3):
            request = server.submit([*prefix, *text(8)], 1)
            request.req._compute_max_prefix_len = lambda _: 0  # as `logprob_start_len` 0 makes it
            server.run()
            assert request.hit == 0
        assert not line_of(server).thrashing.is_on


def test_a_pause_in_the_thrashing_does_not_renew_a_wait():
    with crowded() as (server, _):
        cold, thrashing = server.submit(text(LENGTH)), line_of(server).thrashing
        for _ in range(MOST_PASSES):
            server.submit(text(1))
            assert cold not in server.prefill()
            thrashing.is_on = False
            server._order([cold.req], server._batch(server.running))
            thrashing.is_on = True
        assert server.prefill() == [cold]


def test_decode_steps_count_when_each_round_shows_another_microbatch():
    with crowded() as (server, earlier):
        server.submit(follow_up(earlier), 100)
        cold, line = server.submit(text(LENGTH)), line_of(server)
        server.prefill()
        pair = [request.req for request in server.running]
        for step in range(2 * -(-32 * LENGTH // POOLS["chunk"]) + 2):
            has_room = line.has_room_for(cold.req, [pair[step % 2]], [])
            assert step or not has_room
            pair[1 - step % 2].output_ids.append(1)
        for req in pair:
            del req.output_ids[1:]
        assert has_room


def test_a_request_that_rejoins_the_line_is_held_once():
    with crowded() as (server, _):
        line, (first, second) = line_of(server), (server.submit(text(LENGTH)) for _ in range(2))
        for request, hit in (first, 0), (second, 0), (second, LENGTH), (second, 0):
            line.note_hit(request.req, hit)
        line.held()
        assert server.engine.cache.monitor.holds.in_line == 2


def test_the_variable_turns_it_off():
    with crowded(environment=WITHOUT_ADMISSION) as (server, earlier):
        cold, warm = server.submit(text(LENGTH)), server.submit(follow_up(earlier))
        assert server.prefill() == [cold, warm]


def test_a_short_request_such_as_a_health_check_is_not_held():
    with crowded() as (server, _):
        _, short = server.submit(text(LENGTH)), server.submit(text(1))
        assert server.prefill() == [short]


def test_nothing_is_held_on_an_idle_server():
    with server_with() as server:
        thrash(server)
        request = server.submit(text(7 * LENGTH))
        assert server.prefill() == [request]


@pytest.mark.parametrize(("is_short", "most"), [(True, MOST_PASSES), (False, 8)])
def test_the_first_in_line_is_passed_only_so_often(is_short, most):
    with crowded() as (server, earlier):
        first, second, passes = server.submit(text(LENGTH)), server.submit(text(LENGTH)), 0
        while first.hit is None:
            passing = server.submit(text(1) if is_short else follow_up(earlier))
            server.prefill()
            passes += first.hit is None and passing.hit is not None
        assert passes == most
        assert second.hit is None


def test_a_long_reply_holds_a_request_only_for_as_long_as_its_prefill_takes():
    with crowded() as (server, _):
        cold = server.submit(text(LENGTH))
        while not server.prefill():
            server.decode(1)
        assert cold.hit is not None and server.running
        assert server.decode_steps == -(-32 * LENGTH // POOLS["chunk"])


def test_the_bound_holds_within_one_batch():
    with crowded(max_running=128) as (server, _):
        cold, short = server.submit(text(LENGTH)), [server.submit(text(1)) for _ in range(100)]
        assert server.prefill() == short[:MOST_PASSES]
        assert server.prefill()[0] is cold


def test_a_higher_priority_does_not_renew_the_wait_of_a_lower_one():
    with crowded(server_args={"enable_priority_scheduling": True}) as (server, _):
        cold = server.submit(text(LENGTH), priority=1)
        for number in range(MOST_PASSES):
            if number == MOST_PASSES // 2:
                server.submit(text(LENGTH), priority=2)
            server.submit(text(1), priority=1)
            assert cold not in server.prefill()
        assert server.prefill() == [cold]


def test_where_lpm_stops_ranking_a_long_queue_hits_still_pass():
    with crowded(schedule="lpm") as (server, earlier):
        server.submit(text(LENGTH))
        warm = [server.submit(follow_up(earlier)) for _ in range(130)]
        assert server.prefill()[0] is warm[0]


def test_a_request_that_loses_its_hit_joins_the_end_of_the_line():
    with crowded() as (server, earlier):
        cold = server.submit(text(LENGTH))
        server.prefill()
        late = server.submit(follow_up(earlier))
        server._order([each.req for each in server.waiting], server._batch(server.running))
        server.evict(full=POOLS["tokens"])
        assert server.prefill() == []
        server.decode()
        assert server.prefill()[0] is cold
        server.run()
        assert late.hit == 0


def test_an_aborted_request_leaves_the_line():
    with crowded() as (server, _):
        first, _ = server.submit(text(LENGTH)), server.submit(text(LENGTH))
        server.prefill()
        server.abort(first)
        server.prefill()
        assert server.engine.cache.monitor.holds.in_line == 1


def test_a_retracted_request_is_not_held():
    with crowded() as (server, earlier):
        request = server.submit(follow_up(earlier), 50)
        server.prefill()
        server.retract(request)
        server.evict(full=POOLS["tokens"])
        assert server.prefill() == [request]


def test_a_hit_on_the_host_counts_as_a_hit():
    with crowded(server_args=host_tier("write_through", 1.1)) as (server, earlier):
        server.engine.link.finish()
        server.evict(full=POOLS["tokens"])
        _, warm = server.submit(text(LENGTH)), server.submit(follow_up(earlier))
        assert server.prefill() == [warm]
        assert warm.req.host_loaded_length


def test_a_hit_in_a_store_counts_as_a_hit(tmp_path):
    start = partial(serving_with_storage, tmp_path)
    with server_with(start) as other:
        elsewhere = other.serve(text(2 * LENGTH))
    with server_with(start) as server:
        with patch.object(server, "_prefetch"):  # or the store would end the thrashing
            server.submit(thrash(server), 100)
        while not server.running:
            server.prefill()
        cold, warm = server.submit(text(LENGTH + 50)), server.submit(follow_up(elsewhere))
        server.link.finish()
        assert server.prefill() == [warm]
        assert warm.req.storage_hit_length and notes_of(cold.req).is_in_line


def test_metrics_show_how_many_are_held_and_for_how_long(monkeypatch):
    with crowded(start=exporting) as (server, _):
        monkeypatch.setattr(holds, "monotonic", lambda: 1000)
        for _ in range(2):
            server.submit(text(LENGTH))
        server.prefill()
        server.publish()
        assert read("unified_cache_held_requests") == 2
        monkeypatch.setattr(holds, "monotonic", lambda: 1007)
        server.run()
        assert read("unified_cache_held_requests") == 0
        assert read("unified_cache_hold_seconds_sum", cause="room") == 2 * 7


def test_a_typed_fcfs_keeps_its_order(monkeypatch):
    args = type("Args", (), {"launch_command": "serve --schedule-policy fcfs"})
    monkeypatch.setattr(flags, "get_server_args", args)
    with crowded() as (server, earlier):
        cold, warm = server.submit(text(LENGTH)), server.submit(follow_up(earlier))
        assert server.prefill() == [cold, warm]


def test_a_typed_order_that_ignores_hits_is_left_alone():
    with crowded(schedule="lof") as (server, earlier):
        warm, cold = server.submit(follow_up(earlier), 2), server.submit(text(LENGTH), 9)
        assert server.prefill() == [cold, warm]


def test_under_lpm_nobody_passes_a_held_request():
    with crowded(schedule="lpm") as (server, earlier):
        server.submit(text(LENGTH))
        server.submit(text(1))
        warm = server.submit(follow_up(earlier))
        assert server.prefill() == [warm]


@pytest.mark.parametrize(
    ("cold", "warm", "admitted"),
    [(1, 1, ["warm"]), (1, 0, []), (2, 2, ["warm", "cold"]), (2, 1, ["cold", "warm"])],
)
def test_nobody_waits_for_a_lower_priority_or_is_passed_by_one(cold, warm, admitted):
    """The running request has priority 1."""
    with crowded(server_args={"enable_priority_scheduling": True}, max_running=8) as pair:
        server, earlier = pair
        names = {
            server.submit(text(LENGTH), priority=cold): "cold",
            server.submit(follow_up(earlier), priority=warm): "warm",
        }
        assert [names[request] for request in server.prefill()] == admitted


def test_a_long_hold_is_explained_and_logged(monkeypatch, caplog):
    with crowded(environment={"UNIFIED_CACHE_EXPLAIN": "1"}) as (server, _):
        monkeypatch.setattr(holds, "monotonic", lambda: 1000)
        first, second = server.submit(text(LENGTH)), server.submit(text(LENGTH))
        server.prefill()
        monkeypatch.setattr(holds, "monotonic", lambda: 1045)
        with caplog.at_level(logging.WARNING, "unified_cache"):
            server.run()
    for request in first, second:
        told = explanation.explain(request.req)
        assert (told["held_for"], told["held_seconds"]) == ("room", 45)
    assert caplog.text.count("over capacity. A request was held back for 45 seconds") == 1


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
