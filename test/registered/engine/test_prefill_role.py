"""The cache on a prefill server, where slots are still being sent after their checkpoint."""

import sys
from contextlib import contextmanager

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SENDS_A_LAST_CHUNK_BEFORE_ITS_CHECKPOINT, needs
from support.in_process.prefill_server import Sends
from support.in_process.scheduler import serving, text
from unified_cache.core.policies.adaptive.placement import AdaptivePlacement
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=10, suite="unit")

PREFILL = {"disaggregation_mode": "prefill"}


@pytest.mark.parametrize("length", [127, 128, 129, 600])
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_the_window_to_send_outlasts_any_eviction(shape, length):
    with serving(policy=None, shape=shape, page=16, window=20, server_args=PREFILL) as server:
        request = server.submit(text(length), 2)
        while not server.running:
            server.prefill()
        server.evict(full=8192, window=4096, state=64)
        first = (length - 20) // 16 * 16
        row = server.engine.rows.req_to_token[request.req.kv.req_pool_idx, first:length].long()
        sent = server.model.window[server.engine.allocator.translate_loc_from_full_to_swa(row)]
        assert sent.equal(server.model.expected(request)[first:length])


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_chunks_that_await_a_decode_server_are_not_published(shape):
    with serving(policy=None, shape=shape, server_args=PREFILL | host_tier()) as server:
        prompt = text(1000)
        req = server.submit(prompt).req
        for chunks in (1, 2, 3):
            server.prefill()
            server.cache.advance_unpublished_req(req)
            req.prefix_len = req.extend_end
            assert server.engine.used()[:2] == (256 * chunks, 33)
            assert server.cached(prompt) == 0
        server.run()
        assert server.cached(prompt) >= 960


@contextmanager
def prefill_server(early=False, policy=None, **settings):
    """Also checks, after every step, that nothing which is being sent has been freed."""
    with serving(policy=policy, server_args=PREFILL, page=16, chunk=64, **settings) as server:
        server.sends, check = Sends(server.engine, early), server.check
        server.check = lambda: (check(), server.sends.check())
        yield server


def prefill_all(server):
    while server.waiting or server.chunked:
        server.prefill()


@pytest.mark.parametrize("eagle", [False, True])
@pytest.mark.parametrize("policy", [None, "lru"])
@pytest.mark.parametrize("traffic", ["fork", "twins"])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_slot_is_freed_while_it_is_being_sent(shape, traffic, policy, eagle):
    with prefill_server(policy=policy, shape=shape, eagle=eagle) as server:
        prompt = text(2000)
        server.submit(prompt, 2)
        if traffic == "fork":  # the tree has the shared KV, but few resume points within it
            server.run()
        request = server.submit(prompt[:1500] + text(500), 2)
        prefill_all(server)
        server.evict(full=8192, window=4096, state=64)
        assert sum(map(len, server.sends.in_flight[request.req][0])) == 2000


@pytest.mark.parametrize("shape", ["swa", "mamba", "swa+mamba"])
def test_each_chunk_is_sent_at_once_even_if_its_end_gets_no_checkpoint(shape, monkeypatch):
    monkeypatch.setattr(
        AdaptivePlacement, "wants_chunk_end", lambda *_: False
    )  # as in a short pool
    with prefill_server(shape=shape) as server:
        prompt = text(4000)
        request = server.submit(prompt, 2)
        for chunks in range(4):
            server.prefill()
            assert request.req.start_send_idx == 64 * chunks
        server.abort(request)
        assert server.cached(prompt) == 0


def test_a_prompt_that_ends_just_past_a_chunk_without_a_checkpoint_still_gets_one(monkeypatch):
    monkeypatch.setattr(
        AdaptivePlacement, "wants_chunk_end", lambda *_: False
    )  # as in a short pool
    with prefill_server(shape="swa") as server:
        prompt = server.serve(text(256 + 5), 2).prompt
        assert server.cached(prompt) == 256


@needs(SENDS_A_LAST_CHUNK_BEFORE_ITS_CHECKPOINT)
@pytest.mark.parametrize("shape", SHAPES)
def test_duplicates_that_a_pipeline_stage_is_sending_are_freed_afterwards(shape):
    with prefill_server(early=True, shape=shape) as server:
        server.serve(prompt := text(64))
        server.submit(prompt, 2)
        prefill_all(server)
        server.evict(full=8192, window=4096, state=64)
        recomputed = 16 if shape in ("full", "swa") else 64
        assert server.engine.used().full == 64 + recomputed
        server.run()
        assert server.engine.used().full == (0 if "mamba" in shape else 64)  # without its state


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
