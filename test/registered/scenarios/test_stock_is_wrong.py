"""Cases in which the request after a hit reads wrong KV or a wrong state from stock's cache.

Each runs on both caches. Stock must fail at that very read, so a release that mends one shows here.
"""

import sys
from dataclasses import replace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    KEEPS_A_STATE_FROM_PAST_A_SESSIONS_TURN,
    SKIPS_A_LEADING_MAMBA_LAYER_IN_A_LOAD,
)
from support.in_process import scheduler_oracle
from support.in_process.decode_batch import DecodeBatch, decode_with_overlap
from support.in_process.points import prompt_point
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.speculation import EAGLE, open_a_streaming_session
from unified_cache.replay import pools
from unified_cache.replay.host import host_tier

register_cpu_ci(est_time=10, suite="unit")


def on_both_caches(request_number, reads, when=True):
    error = pytest.RaisesExc(AssertionError, match=rf"^Request\({request_number}, .* read {reads}")
    wrong = pytest.mark.xfail(when, reason=f"stock serves {reads}", strict=True, raises=error)
    return pytest.mark.parametrize(
        "cache",
        [
            pytest.param({"policy": None}, id="default"),
            pytest.param({"policy": "lru"}, id="lru"),
            pytest.param({"policy": None, "backend": None}, id="stock", marks=wrong),
        ],
    )


@on_both_caches(2, "a wrong state")
@pytest.mark.parametrize("prefill_at", [127, 128])
def test_overlap_overwrites_the_last_state(cache, prefill_at):
    """The prefill at the first boundary upsets the order of the two tracking slots. The step that
    is launched past the request's end then writes the state at 256 over the one labelled 128.
    """
    with serving(**cache, shape="swa+mamba", server_args={"mamba_track_interval": 128}) as server:
        first = decode_with_overlap(server, 256, lambda at: at == prefill_at, interrupted=True)
        assert server.serve(follow_up(first)).hit == 64


@on_both_caches(2, "a wrong state")
@pytest.mark.parametrize("strategy", ["extra_buffer", "extra_buffer_lazy"])
def test_a_mixed_batch_tracks_a_state_off_the_page_grid(cache, strategy):
    """Each chunk gives a token to the decode step, which moves the later chunks off the pages."""
    with serving(**cache, shape="swa+mamba", strategy=strategy, page=16) as server:
        batch = DecodeBatch(server, server.submit(text(127), 10))
        long = server.submit(text(1000))
        while long.remaining:
            batch.mix_into_prefill()
        server.run()
        assert server.serve([*long.prompt, *text(100)]).hit == 432


class TargetModel(scheduler_oracle.Oracle):
    """Leaves out the draft's KV, where a fault would only cost guesses."""

    def __init__(self, engine):
        super().__init__(engine)
        self.settings = replace(self.settings, eagle=False)


def next_turns_hit(cache, shape, past_the_end):
    with serving(**cache, model=TargetModel, shape=shape, eagle=True, server_args=EAGLE) as server:
        first = open_a_streaming_session(server, past_the_end)
        second = server.serve(follow_up(first), session=first.req.session)
        server.cache.release_session("chat")
        return second.hit


@on_both_caches(1, "wrong FULL KV")
@pytest.mark.parametrize("shape", ["full", "swa"])
def test_a_streaming_session_keeps_a_rejected_guess(cache, shape):
    assert next_turns_hit(cache, shape, past_the_end=0) == 109


@pytest.mark.parametrize("shape", ["full", "swa"])
def test_stock_is_right_if_the_guess_was_accepted(shape):
    assert next_turns_hit({"policy": None, "backend": None}, shape, past_the_end=3) == 110


@on_both_caches(1, "a wrong state", when=KEEPS_A_STATE_FROM_PAST_A_SESSIONS_TURN)
def test_a_streaming_session_keeps_a_state_from_past_its_turn(cache):
    assert next_turns_hit(cache, "swa+mamba", past_the_end=3) == 64


@pytest.fixture
def mamba_layer_first(monkeypatch):
    monkeypatch.setattr(pools, "STATE_LAYER", 0)
    for module in (pools, scheduler_oracle):
        monkeypatch.setattr(module, "FULL_LAYER", 2)


@on_both_caches(1, "a wrong state", when=SKIPS_A_LEADING_MAMBA_LAYER_IN_A_LOAD)
@pytest.mark.usefixtures("mamba_layer_first")
def test_a_host_load_skips_a_leading_mamba_layer(cache):
    with serving(**cache, shape="swa+mamba", page=16, server_args=host_tier()) as server:
        first = server.serve(text(192))
        server.engine.drain()
        server.model.states.fill_(-1)  # or the freed slot might still hold the right state
        second = server.serve(follow_up(first))
        assert second.hit == second.req.host_loaded_length == prompt_point(server, 192)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
