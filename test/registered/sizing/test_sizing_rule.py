"""How the memory is divided, for any model."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from unified_cache.sizing.rule import DEFAULT_RUNNING_REQUESTS, Needs, Sizes, wanted_sizes

register_cpu_ci(est_time=15, suite="unit")


def needs_for(slot_bytes, window=1024, page=64, chunk=8192):
    """As SGLang's formula has them, without speculation."""
    lag = 128
    windows = {
        "window": window,
        "usual_window_tokens": window + lag,
        "most_window_tokens": window + lag + 2 * page,
        "prefill_tokens": 2 * chunk,
    }
    return Needs(
        slot_bytes=slot_bytes,
        context=1 << 17,
        states_per_request=5 if slot_bytes.states else 0,
        **windows if slot_bytes.window_tokens else {},
    )


def stock_for(cost, memory):
    states = int(memory * 0.9 / 1.9 // cost.states) if cost.states else 0
    tokens = int((memory - states * cost.states) // (cost.tokens + 0.8 * cost.window_tokens))
    return Sizes(tokens, int(0.8 * tokens) * bool(cost.window_tokens), states)


def wanted(needs, stock, limit):
    return wanted_sizes(needs, needs.pools(stock, min(stock.states // 5 or 2048, 2048)), limit)


def room(needs, sizes):
    rooms = [needs.requests_in(sizes.window_tokens)] if sizes.window_tokens else []
    return min(rooms + [sizes.states // 5] * bool(sizes.states))


@st.composite
def servers(draw):
    has_window, has_state = draw(st.sampled_from([(1, 0), (0, 1), (1, 1)]))
    cost = Sizes(
        draw(st.integers(1 << 10, 1 << 16)),
        draw(st.integers(1 << 10, 1 << 18)) * has_window,
        draw(st.integers(1 << 18, 1 << 27)) * has_state,
    )
    needs = needs_for(cost, draw(st.sampled_from([128, 1024, 4096])))
    return needs, stock_for(cost, draw(st.integers(2, 140)) << 30)


@given(servers())
def test_by_default_kv_only_gains_and_a_busy_server_keeps_its_batch(server):
    needs, stock = server
    ours = wanted(needs, stock, None)
    assert 0 <= stock.bytes_at(needs.slot_bytes) - ours.bytes_at(needs.slot_bytes) < 1 << 16
    assert ours.window_tokens <= stock.window_tokens
    assert ours.states <= stock.states
    assert room(needs, ours) >= min(DEFAULT_RUNNING_REQUESTS, room(needs, stock))
    assert ours.states // 5 >= min(stock.states // 5, 2048)


@given(servers(), st.integers(1, 4096))
def test_a_limit_never_costs_requests_or_starves_kv(server, limit):
    needs, stock = server
    ours = wanted(needs, stock, limit)
    assert ours.bytes_at(needs.slot_bytes) <= stock.bytes_at(needs.slot_bytes)
    assert room(needs, ours) >= min(limit, room(needs, stock))
    assert ours.tokens >= max(stock.tokens // 2, min(stock.tokens, needs.context))


@pytest.mark.parametrize(("limit", "running"), [(120, 120), (4000, 97)])
def test_states_grow_for_a_limit_only_if_that_reaches_it(limit, running):
    needs = needs_for(Sizes(4096, 0, 40 << 20))
    stock = stock_for(needs.slot_bytes, 40 << 30)
    assert room(needs, stock) == 97
    assert room(needs, wanted(needs, stock, limit)) == running


def test_dearer_snapshots_get_a_larger_share():
    def share(state_bytes):
        needs = needs_for(Sizes(1024, 0, state_bytes))
        ours = wanted(needs, stock_for(needs.slot_bytes, 1 << 40), None)
        return ours.states * state_bytes / (1 << 40)

    # A state that costs 8,192 tokens is sized for a point every 32,768.
    assert share(8 << 20) == pytest.approx(1 / 5, rel=0.001)
    assert share(32 << 20) == pytest.approx(1 / 3, rel=0.001)
    assert share(2 << 20) == pytest.approx(0.15, rel=0.001), "the least share"


@pytest.mark.parametrize(("page", "window"), [(1, 64), (16, 64), (16, 512)])
def test_the_window_room_is_what_sglang_then_runs(page, window):
    """Outputs outgrow the window, and all do so together."""
    requests, needs = 12, needs_for(Sizes(1, 1), window=window, page=page, chunk=256)
    pools = {"tokens": 24576, "window_tokens": needs.window_tokens_for(requests) + page - 1}
    with serving(
        policy=None, shape="swa", window=window, page=page, max_running=requests, **pools
    ) as server:
        batch = [server.submit(text(window + 3 * n + 40), window + 250) for n in range(requests)]
        while server.prefill():
            pass
        assert len(server.running) == requests
        server.run(decode_steps=16)
    assert not any(request.req.retracted_stain for request in batch)


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_a_passed_window_can_be_evicted_and_the_turn_still_resumes(shape):
    with serving(policy=None, shape=shape, window=512, page=16) as server:
        turn = server.submit(text(1024), 321)
        while server.prefill():
            pass
        for _ in range(300):
            server.decode(1)
        before = server.engine.used().window
        server.evict(window=before)
        assert before - server.engine.used().window >= 128
        server.run()
        assert server.serve(follow_up(turn)).hit >= 1024 + 256


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
