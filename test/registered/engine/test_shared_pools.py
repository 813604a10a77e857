"""--enable-unified-memory, on SGLang's real shared pools. They move slots about as they trade."""

import math
import random
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    COMPACTS_PAGE_BY_PAGE,
    HAS_SEVERAL_WINDOW_POOLS,
    OVERADMITS_ON_SHARED_MEMORY,
    needs,
)
from support.in_process import shared_pools
from support.in_process.points import with_margin
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.traffic import traffic
from unified_cache.replay import pools as replay_pools
from unified_cache.replay.host import host_tier
from unified_cache.settings import StartupError
from unified_cache.sizing.rule import Sizes

register_cpu_ci(est_time=30, suite="unit")

TIGHT = {"shared": True, "tokens": 2048, "window_tokens": 768, "states": 20, "max_running": 4}
MODELS = {
    "swa": {"shape": "swa"},
    "swa-paged-eagle": {"shape": "swa", "page": 16, "eagle": True},
    "mamba": {"shape": "mamba", "page": 16},
    "mamba-no-buffer": {"shape": "mamba", "strategy": "no_buffer"},
    "hybrid": {"shape": "swa+mamba", "page": 16},
    "hybrid-lazy": {"shape": "swa+mamba", "strategy": "extra_buffer_lazy"},
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


def test_random_conversations_in_tight_shared_pools(model, policy):
    with serving(policy=policy, **TIGHT, **model) as server:
        requests = server.converse()
        assert sum(bool(request.hit) for request in requests) >= 10
        lost = [each for each in requests if each.hit and server.cached(each.prompt) < each.hit]
        assert lost, "nothing had to be evicted"


def test_an_allocation_evicts_only_what_it_needs(model, policy):
    with serving(policy=policy, **TIGHT, **model) as server:
        prompts = [server.serve(text(200)).prompt for _ in range(30)]
        kept = [server.cached(prompt) >= 192 for prompt in prompts]
        assert kept == sorted(kept)
        assert 6 <= sum(kept) < 30


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_states_can_take_the_memory_of_cached_kv(shape, policy):
    with serving(policy=policy, **TIGHT | {"states": 12}, shape=shape, page=16) as server:
        for _ in range(4):
            server.serve(text(900))
        prompts = [text(65) for _ in range(16)]
        for prompt in prompts:
            for _ in range(4):  # seldom used, it would promise less per byte than the long ones
                server.serve(prompt)
        assert all(server.cached(prompt) == 64 for prompt in prompts)


@pytest.fixture
def large_states(monkeypatch):
    """As in a real model, a state costs as much as hundreds of tokens."""
    state = replay_pools.state_params()
    large = replace(state, shape=replace(state.shape, temporal=(1, 64, 32)))
    monkeypatch.setattr(replay_pools, "state_params", lambda *_: large)
    return TIGHT | {"tokens": 4096, "window_tokens": 1024, "states": 12, "max_running": 2}


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_an_allocation_takes_the_memory_of_states_when_all_kv_is_locked(
    shape, policy, large_states
):
    with serving(policy=policy, **large_states, shape=shape, page=16) as server:
        running = server.submit(text(65), 999)
        server.prefill()
        long = server.submit(text(2900))
        while long.remaining:
            assert server.prefill() or server.decode()
        assert long.req.retraction_count == running.req.retraction_count == 0


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_a_long_prompt_gets_its_memory_back_from_cached_states(shape, policy, large_states):
    """Stock SGLang 0.5.23 never admits it."""
    with serving(policy=policy, **large_states, shape=shape, page=16) as server:
        last = [server.serve(text(65)) for _ in range(30)][-1]
        assert server.engine.used().state > 12
        assert server.serve(follow_up(last, 3500)).hit == 64
        assert server.engine.used().state > 4, "more was evicted than the prompt needs"


def test_it_need_not_wait_for_the_running_requests_to_end(policy, large_states):
    with serving(policy=policy, **large_states, shape="mamba", page=16) as server:
        for _ in range(30):
            server.serve(text(65))
        running = server.submit(text(65), 20)
        server.prefill()
        long = server.submit(text(3000))
        assert server.prefill() == [long] and running.remaining


@needs(COMPACTS_PAGE_BY_PAGE)
def test_at_small_pages_states_and_kv_seldom_trade_the_same_bytes_back(monkeypatch):
    """On 0.5.23 each page that must move for that is a turn of a Python loop."""
    pools = {"tokens": 1 << 16, "states": 160, "slot_bytes": Sizes(1, 0, 256), "chunk": 1024}
    with traffic(None, shape="mamba", shared=True, page=1, context=8192, **pools) as server:
        kv, moved = server.engine.allocator.full_attn_allocator, []
        move = kv._move_pages
        monkeypatch.setattr(
            kv, "_move_pages", lambda *both: moved.append(len(both[0])) or move(*both)
        )
        for _ in range(80):
            server.serve(text(6000), 70)
    assert 0 < sum(moved) < 80 * 6000 // 10


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_a_window_moves_onto_slots_that_another_request_has_locked(shape, policy):
    with serving(policy=policy, shared=True, shape=shape, page=16) as server:
        shared = text(128)
        holder = server.submit(with_margin(server, shared + text(96)), 50)
        server.prefill()
        server.submit(shared + text(5), 50)
        server.prefill()
        assert holder in server.running
        assert server.serve(shared + text(5)).hit == 128


STOCK_STOPS = pytest.mark.xfail(
    OVERADMITS_ON_SHARED_MEMORY,
    reason="it admits too much",
    strict=True,
    raises=(ValueError, AssertionError),
)


@pytest.mark.parametrize(
    "cache", [{}, pytest.param({"backend": None}, marks=STOCK_STOPS)], ids=["ours", "stock"]
)
def test_a_last_chunk_that_is_cut_short_lets_no_other_prefill_be_chunked(cache):
    with serving(policy=None, **TIGHT, **cache, shape="swa", page=16) as server:
        running = server.submit(text(16), 1300)
        running.req.sampling_params.max_new_tokens = 2  # a server counts on short outputs
        long = server.submit(text(440), 1000)
        assert server.prefill() == [running, long]
        running.req.sampling_params.max_new_tokens = 1300  # until it has had to retract
        newcomer = server.submit(text(100))
        assert server.prefill() == [long]
        assert server.chunked is (long if OVERADMITS_ON_SHARED_MEMORY else None)
        server.abort(running)
        server.run()
        assert long.remaining == newcomer.remaining == 0


@pytest.mark.parametrize(
    "cache", [{}, pytest.param({"backend": None}, marks=STOCK_STOPS)], ids=["ours", "stock"]
)
def test_a_prefill_is_admitted_only_with_room_for_its_tracking_slots(cache, large_states):
    pools = large_states | {"max_running": 4, "states": 20, "chunk": 16384}
    for length in range(1400, 2500, 100):
        with serving(policy=None, **pools, **cache, shape="mamba", page=16) as server:
            requests = [server.submit(text(length), 2) for _ in range(4)]
            server.run()
            assert [request.remaining for request in requests] == [0] * 4


@needs(HAS_SEVERAL_WINDOW_POOLS)
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
@pytest.mark.parametrize("page", [1, 16])
def test_random_conversations_with_several_window_pools(shape, page):
    with serving(policy=None, **TIGHT, shape=shape, page=page, more_windows=(96,)) as server:
        assert sum(bool(request.hit) for request in server.converse()) >= 10


@needs(HAS_SEVERAL_WINDOW_POOLS)
def test_each_window_pool_keeps_its_own_length(policy):
    with serving(policy=policy, shared=True, shape="swa+mamba", more_windows=(96,)) as server:
        first = server.serve(with_margin(server, text(200)))
        cache = server.engine.cache
        assert [cache.window_evictable_size(f"window_{n}") for n in (32, 96)] == [32, 96]
        assert server.serve(follow_up(first)).hit == 192


@pytest.fixture
def copies_on_cpu():
    with shared_pools.copies_on_cpu():
        yield


@pytest.mark.usefixtures("copies_on_cpu")
@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize(
    "shape",
    [
        {"shape": "swa"},
        {"shape": "mamba"},
        {"shape": "swa+mamba"},
        pytest.param(
            {"shape": "swa+mamba", "more_windows": (96,)}, marks=needs(HAS_SEVERAL_WINDOW_POOLS)
        ),
    ],
    ids=["swa", "mamba", "hybrid", "two-windows"],
)
def test_a_host_tier_behind_shared_pools(shape, write_policy, policy):
    host = host_tier(write_policy, ratio=4)
    with serving(policy=policy, **TIGHT, **shape, page=16, server_args=host) as server:
        server.engine.link.delay = 2
        turns = [server.serve(with_margin(server, text(256))) for _ in range(16)]
        assert server.cached(turns[0].prompt) == 0
        turns = [server.serve(follow_up(turn)) for turn in turns]
        assert [turn.hit for turn in turns] == [256] * 16
        assert turns[0].req.host_loaded_length == 256
        server.converse(20)


@pytest.fixture
def slow_host(copies_on_cpu, large_states):
    """Opens a server whose copies end only when it waits for them."""

    @contextmanager
    def open_server(shape):
        pools = large_states | {"max_running": 4, "states": 16, "chunk": 4096}
        host = host_tier(ratio=4)
        with serving(policy="lru", **pools, shape=shape, page=16, server_args=host) as server:
            shared_pools.hold_still_during_copies(server.engine)
            server.engine.link.delay = math.inf
            yield server
            server.engine.link.finish()

    return open_server


def test_a_load_leaves_its_batch_the_states_that_it_was_admitted_with(slow_host):
    """Long prompts have taken the states' memory, which comes back only if their pages move."""
    with slow_host("mamba") as server:
        first = server.serve(text(256))
        for _ in range(8):
            server.serve(text(1500))
            server.engine.link.finish()
        assert server.cached(first.prompt) == 0
        turn = server.submit(follow_up(first), 2)
        batch = [turn, *(server.submit(text(20), 2) for _ in range(3))]
        assert server.prefill() == (batch if OVERADMITS_ON_SHARED_MEMORY else batch[:3])
        assert turn.req.host_loaded_length == 256


def test_copies_leave_room_for_crowds_of_long_and_short_prompts(slow_host):
    """Each change of length shifts memory between states and KV, past the windows between them."""
    rng, requests = random.Random(2), []
    with slow_host("swa+mamba") as server:
        for _ in range(10):
            length = rng.choice([65, 65, 300, 900, 2000])
            for _ in range(4):
                goes_on = requests and rng.random() < 0.4
                prompt = follow_up(rng.choice(requests))[:2500] if goes_on else text(length)
                requests.append(server.submit(prompt, 2))
            server.run()
            server.engine.link.finish()
    assert any(request.req.host_loaded_length for request in requests)


@needs(OVERADMITS_ON_SHARED_MEMORY)
def test_a_replay_on_shared_memory_is_refused_without_a_hook_that_it_needs(slow_host, monkeypatch):
    monkeypatch.delattr("sglang.srt.mem_cache.allocation.ensure_mamba_capacity")
    refused = pytest.raises(StartupError, match="Remove --enable-unified-memory")
    with refused, slow_host("swa+mamba"):
        pass


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
