"""A verify step commits tokens past the stop. KV can be cut back, but a state cannot."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from support.in_process.speculation import EAGLE, open_a_streaming_session

register_cpu_ci(est_time=10, suite="unit")

PROMPT = 30
# With overlap, a request has two tracking slots, and so still holds the state before the last.
STRATEGIES = {
    "two-slots": ({}, 64),
    "one-slot": ({"server_args": {"disable_overlap_schedule": True}}, 0),
    "lazy": ({"strategy": "extra_buffer_lazy"}, 0),
}


def overshoot(server, visible, committed):
    """Run to `committed` tokens, and find that the text ended at `visible`. Return both texts."""
    request = server.submit(text(PROMPT), 200)
    server.prefill()
    assert server.decode(committed - PROMPT) == committed - PROMPT
    request.req.finished_len = visible - PROMPT
    server.abort(request)  # released with a last checkpoint, like any finished request
    tokens = [*request.prompt, *request.output]
    return tokens[:visible], tokens[:committed]


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize(("settings", "fallback"), STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("visible", [126, 127, 128, 129])
def test_a_state_tracked_past_the_key_is_never_stored(shape, page, settings, fallback, visible):
    with serving(policy=None, shape=shape, page=page, eagle=True, **settings) as server:
        history, with_drafts = overshoot(server, visible, 130)
        expected = 128 if visible >= 128 else fallback
        assert server.cached(with_drafts) == expected
        assert server.serve(history + text(10), 5).hit == expected


@pytest.mark.parametrize(("visible", "expected"), [(127, 0), (130, 130)])
def test_a_working_state_is_stored_only_if_the_text_reaches_it(visible, expected):
    with serving(policy=None, shape="mamba", strategy="no_buffer", eagle=True) as server:
        history, _ = overshoot(server, visible, 130)
        assert server.serve(history + text(10), 5).hit == max(expected, PROMPT)


@pytest.mark.parametrize("shape", ["full", "swa"])
@pytest.mark.parametrize(("page", "expected"), [(1, 126), (16, 112)])
def test_kv_is_cut_back_to_the_visible_text(shape, page, expected):
    with serving(policy=None, shape=shape, page=page, eagle=True) as server:
        history, with_drafts = overshoot(server, 127, 130)
        assert server.cached(with_drafts) == expected
        assert server.serve(history + text(10), 5).hit == expected


@pytest.mark.parametrize(("shape", "expected"), [("swa", 48), ("swa+mamba", 64)])
def test_the_page_that_eagle_gives_up_never_parts_a_state_from_its_kv(shape, expected):
    with serving(policy=None, shape=shape, page=16, eagle=True) as server:
        first = server.serve(text(64))
        assert server.serve([*first.prompt, *text(40)], 5).hit == expected


@pytest.mark.parametrize("shape", ["full", "swa", "mamba", "swa+mamba"])
@pytest.mark.parametrize("past_the_end", [0, 3])
def test_a_streaming_session_resumes_from_nothing_that_a_guess_wrote(shape, past_the_end, policy):
    with serving(policy=policy, shape=shape, eagle=True, server_args=EAGLE) as server:
        first = open_a_streaming_session(server, past_the_end)
        second = server.serve(follow_up(first), session=first.req.session)
        assert second.hit == (64 if "mamba" in shape else 109)
        server.cache.release_session("chat")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
