"""A store that is slow, full or gone. The test holds its clock, and fails any call to it from the
scheduler's thread.
"""

import logging
import sys
import threading
from unittest.mock import patch

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, text
from support.in_process.storage import serving_with_puppet, serving_with_storage
from unified_cache.storage import client, store

register_cpu_ci(est_time=10, suite="unit")


def stored_prompt(server, length=1000):
    """One that only the store can serve."""
    prompt = follow_up(server.serve(text(length), 70))
    server.flush()
    return prompt


def steps_until_admitted(server, request, most=20):
    """While the workers make no call."""
    for step in range(1, most + 1):
        server.prefill()
        if request.hit is not None:
            return step
    return None


def start_reading(server, prompt, calls=8):
    request, fetches = server.submit(prompt), server.engine.cache.contents.storage.fetches
    while not any(fetch.landing for fetch in fetches.active):
        server.puppet.advance()
        server.link.poll()
    server.puppet.advance(calls)
    server.link.poll()
    return request


def test_under_timeout_a_request_is_admitted_in_the_step_after_its_deadline():
    with serving_with_puppet("timeout") as server:
        request = server.submit(stored_prompt(server, 954))
        server.puppet.now += 0.9  # the time in the queue does not count
        assert steps_until_admitted(server, request) is None
        server.puppet.now += 1 + 0.25 - 0.01
        assert steps_until_admitted(server, request) is None
        server.puppet.now += 0.02
        assert steps_until_admitted(server, request) == 1
        assert (request.hit, server.counts()["timeout"]) == (0, 1)


def test_the_operator_sets_the_deadline():
    config = '{"prefetch_timeout_base": 5, "prefetch_timeout_per_ki_token": 0}'
    with serving_with_puppet("timeout", {"hicache_storage_backend_extra_config": config}) as server:
        request = server.submit(stored_prompt(server))
        server.prefill()
        server.puppet.now += 4.9
        assert steps_until_admitted(server, request) is None
        server.run()
        assert request.hit == 1024


def test_wait_complete_outlasts_a_stall_but_not_a_store_that_never_answers():
    with serving_with_puppet("wait_complete") as server:
        prompt = stored_prompt(server)
        for seconds, hit in (8, 1024), (31, 0):
            request = start_reading(server, prompt)
            server.prefill()
            server.puppet.now += seconds
            assert steps_until_admitted(server, request) == (None if hit else 1)
            server.run()
            assert request.hit == hit
            server.flush()


def test_best_effort_waits_for_nothing_and_takes_what_has_come():
    with serving_with_puppet("best_effort") as server:
        first, second = stored_prompt(server), stored_prompt(server)
        request = server.submit(first)
        assert (steps_until_admitted(server, request), request.hit) == (1, 0)
        server.run()
        request = server.submit(second)
        server.link.finish()  # as if it were far back in the queue
        assert (steps_until_admitted(server, request), request.hit) == (1, 1024)


@pytest.mark.parametrize(("shape", "hit"), [("full", 7 * 16), ("swa+mamba", 0)])
def test_a_read_that_is_cut_short_leaves_only_what_can_be_resumed(shape, hit):
    with serving_with_puppet("best_effort", shape=shape) as server:
        request = start_reading(server, stored_prompt(server))
        assert (steps_until_admitted(server, request), request.hit) == (1, hit)


def test_other_requests_pass_one_that_waits():
    with serving_with_puppet() as server:
        slow, quick = server.submit(stored_prompt(server)), server.submit(text(20))
        assert (steps_until_admitted(server, quick), slow.hit) == (1, None)


def test_points_that_nobody_claims_do_not_hold_up_a_request():
    with serving_with_puppet(tokens=1536) as server:
        prompts = [stored_prompt(server) for _ in range(2)]
        gone = server.submit(prompts[0])
        server.link.finish()
        server.waiting.remove(server._unfinished.pop(gone.req))  # with no word to the cache
        request = server.submit(prompts[1])
        for _ in range(10):
            server.puppet.advance(1000)
            server.prefill()
        assert request.hit == 1024


@pytest.mark.parametrize("ending", ["abort", "flush"])
def test_a_read_that_returns_late_writes_to_no_slot(ending):
    with serving_with_puppet(tokens=1536) as server:
        request = start_reading(server, stored_prompt(server))
        assert any(server.host.used().values())
        server.abort(request)
        if ending == "flush":
            server.flush(waits_for_store=False)
        assert not any(server.host.used().values())
        with patch.object(server, "_prefetch"):  # these fill the host while the read is stuck
            for _ in range(4):
                server.serve(text(1000))
        server.puppet.heal()
        server.host.check()


def test_a_flush_waits_for_no_write_and_the_newest_still_arrive():
    with serving_with_puppet() as server:
        with patch.object(server, "_prefetch"):
            first = server.serve(text(300), 70)
            server.link.poll()
            server.puppet.advance(5)
            calls = server.puppet.calls
            assert not (server.engine.cache.ongoing_backup or server.engine.cache.ongoing_prefetch)
            assert server.flush(waits_for_store=False)
            assert server.puppet.calls == calls
            server.serve(text(300), 70)  # into the same slots
        server.puppet.heal()
        assert server.serve(follow_up(first)).hit == 320


def test_a_flush_counts_the_writes_that_are_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(store, "_MOST_SAVED_BYTES", 1 << 12)
    with serving_with_puppet(page=1) as server, patch.object(server, "_prefetch"):
        server.serve(text(5000))
        server.link.poll()
        assert server.counts()["skipped"] == 0
        server.flush(waits_for_store=False)
        assert server.counts()["skipped"] > 0


def test_a_stalled_store_leaves_the_host_tier_working():
    with serving_with_puppet(tokens=1024, window_tokens=768) as server:
        storage, tier = server.engine.cache.contents.storage, server.engine.cache.contents.host.tier
        with patch.object(server, "_prefetch"):
            for _ in range(30):
                last = server.serve(text(300), 70)
            assert tier.tree.locked < 1024 + 400
            assert server.counts()["skipped"] > 0
            server.engine.evict(*server.engine.evictable())
            assert server.serve(follow_up(last)).hit == 320
        server.puppet.advance()
        server.puppet.now += 11
        server.link.poll()
        server.link.poll()
        assert not (storage.backups.queue or tier.tree.locked)


@pytest.mark.parametrize("fault", ["stall", "fail"])
def test_requests_stop_waiting_for_a_store_that_is_down_until_it_is_back(fault, caplog):
    caplog.set_level(logging.INFO)
    with serving_with_puppet("timeout") as server:
        prompt, puppet = stored_prompt(server), server.puppet
        if fault == "fail":
            puppet.fault = "fail"
            for _ in range(3):
                assert server.serve(text(100)).hit == 0
            assert server.counts()["failed"] >= 3
        else:
            server.submit(text(100))
            puppet.advance()
            server.prefill()
            puppet.now += 3
        request = server.submit(text(100))
        assert steps_until_admitted(server, request) == 1
        assert "storage reads are paused" in caplog.text
        puppet.heal()
        assert "storage reads go on" in caplog.text
        assert server.serve(prompt).hit == 1024


def test_a_full_store_is_still_read_and_later_written_again():
    with serving_with_puppet() as server:
        old = stored_prompt(server)
        server.puppet.fault = "refuse"
        lost = [stored_prompt(server) for _ in range(3)]
        assert server.counts()["failed"] >= 3
        assert server.serve(old).hit == 1024
        server.puppet.heal()
        assert server.serve(lost[0]).hit == 0
        server.flush()
        assert server.serve(lost[0]).hit == 1024


@pytest.mark.parametrize("loses", ["everything", "the head"])
def test_a_conversation_that_goes_on_restores_what_the_store_has_lost(loses):
    with serving_with_puppet() as server:
        first, puppet = server.serve(text(1000), 70), server.puppet
        server.link.finish()
        for key in list(puppet.objects)[: 3 if loses == "the head" else None]:
            del puppet.objects[key]
        puppet.now += 61 * (loses == "the head")
        second = server.serve(follow_up(first, 100), 70)
        server.flush()
        assert server.serve(follow_up(second)).hit == 1216


@pytest.mark.parametrize("loses_points", [True, False])
def test_a_hole_in_the_store_is_not_taken_for_a_fork(loses_points):
    """The state there would take the place of the one that the same prompt needs next time."""
    for blocks_from_the_end in range(4, 12):
        with serving_with_puppet(shape="mamba", chunk=256) as server:
            prompt, objects = list(server.serve(text(1010)).prompt), server.puppet.objects
            server.flush()
            whole = server.serve(prompt).hit
            server.flush()
            blocks = [name for name in objects if "-kv-" in name]
            del objects[blocks[-blocks_from_the_end]]
            for name in [name for name in objects if "-end-" in name] * loses_points:
                del objects[name]
            assert server.serve(prompt).hit < whole
            server.flush()
            assert server.serve(prompt).hit == whole, blocks_from_the_end


def test_a_fork_in_use_is_written_again_from_time_to_time():
    with serving_with_puppet(shape="mamba") as server:
        shared = text(128)
        for _ in range(2):
            server.serve(shared + text(100))
        server.link.finish()
        server.puppet.objects.clear()
        for _ in range(600):
            server.serve(shared + text(3))
        server.flush()
        assert server.serve(shared + text(100)).hit == 128


def test_a_clear_that_fails_is_repeated_and_nothing_is_read_meanwhile():
    with serving_with_puppet() as server:
        old, puppet = stored_prompt(server), server.puppet
        puppet.objects["old"] = b""
        with patch.object(puppet, "clear", return_value=False):
            server.engine.cache.clear_storage_backend()
            puppet.heal()
            assert server.serve(old).hit == 0
            assert "old" in puppet.objects
        while server.engine.cache.attachment.store.is_clearing:
            puppet.heal()
            server.link.poll()
        assert "old" not in puppet.objects
        assert server.serve(stored_prompt(server)).hit == 1024


def test_a_store_that_is_down_at_start_up_is_used_once_it_is_there(tmp_path, caplog):
    create, is_up, connected = client.create_client, threading.Event(), threading.Event()

    def create_if_up(address):
        if not is_up.is_set():
            raise RuntimeError("no master")
        connected.set()
        return create(address)

    with (
        patch.object(client, "create_client", create_if_up),
        serving_with_storage(tmp_path) as server,
    ):
        assert "starting without the file store: no master" in caplog.text
        assert server.serve(stored_prompt(server)).hit == 0
        is_up.set()
        assert connected.wait(60)
        store = server.engine.cache.attachment.store
        while not (store.readers.is_up() and store.writers.is_up()):
            server.link.wait_for_store()
        assert server.serve(stored_prompt(server)).hit == 1024


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
