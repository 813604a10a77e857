"""A checkpoint where the client says, which the second request already hits."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.hints import action, flood, hinted, outcomes
from support.in_process.scheduler import TRACK_INTERVAL, follow_up, serving, text
from unified_cache.names import CHECKPOINT, RETAIN
from unified_cache.replay.scheduler import Model

register_cpu_ci(est_time=6, suite="unit")

SETTINGS = {
    "windows": {"shape": "swa"},
    "windows in pages, with a draft": {"shape": "swa", "page": 16, "eagle": True},
    "states": {"shape": "mamba"},
    "states without tracking": {"shape": "mamba", "strategy": "no_buffer"},
    "all three": {"shape": "swa+mamba", "page": 16},
    "shared memory": {"shape": "mamba", "page": 16, "shared": True},
}


def at(*positions):
    return action(CHECKPOINT, positions=list(positions))


def is_near(server, hit, position):
    settings = server.engine.settings
    step = TRACK_INTERVAL if settings.has_state else settings.page
    return position - step - settings.eagle < hit <= position


@pytest.mark.parametrize("name", SETTINGS)
def test_the_second_request_hits_each_breakpoint(name):
    positions = 70, 200, 530, 690  # two in one chunk, one in a later chunk and one near the end
    with serving(policy=None, **SETTINGS[name]) as server:
        plain, marked = text(700), text(700)
        server.serve(plain)
        server.submit(text(37))  # so that the first chunk ends off the grid
        server.serve(marked, **hinted(at(*positions)))
        assert server.serve(plain[:200] + text(50)).hit == 0
        for position in positions:
            hit = server.serve(marked[:position] + text(50)).hit
            assert is_near(server, hit, position), (position, hit)
        assert outcomes(server) == {"checkpoint": 1}


def test_the_next_turn_still_hits_and_so_does_a_fork(policy):
    with serving(policy=policy, shape="mamba", chunk=1024) as server:
        opening = text(150)
        server.serve(opening + text(300))
        first = server.serve(prompt := opening + text(600), **hinted(at(400)))
        assert is_near(server, server.cached(opening), 150)
        assert is_near(server, server.cached(prompt[:400]), 400)
        assert server.serve(follow_up(first)).hit >= 750 - 2 * TRACK_INTERVAL


class CountsBatches(Model):
    def __init__(self, _):
        self.batches = []

    def prefill(self, batch, requests):
        self.batches.append(len(requests))


def test_only_a_breakpoint_that_is_new_and_far_from_the_end_costs_a_batch():
    with serving(policy=None, shape="mamba", chunk=1024, model=CountsBatches) as server:
        first = server.serve(text(600), **hinted(at(300, 590)))
        assert server.model.batches == [1, 1]
        server.submit(follow_up(first, 140), **hinted(at(300, 590, 735)))
        server.serve(text(100))
        assert server.model.batches == [1, 1, 2]


def test_requests_with_breakpoints_take_turns_to_be_cut():
    with serving(policy=None, shape="swa+mamba", page=16, chunk=1024) as server:
        prompts = [text(400) for _ in range(3)]
        for prompt in prompts:
            server.submit(prompt, **hinted(at(130)))
        server.run()
        assert [server.cached(prompt[:130]) for prompt in prompts] == [128] * 3


def test_a_request_behind_one_that_forks_keeps_its_breakpoint():
    """SGLang 1.0 cuts the first at its fork, and then can track no state in the second."""
    with serving(policy=None, shape="mamba", chunk=2048, tokens=8192) as server:
        opening = text(300)
        server.serve(opening + text(300))
        server.submit(opening + text(400))
        server.submit(prompt := text(900), **hinted(at(500)))
        server.run()
        assert is_near(server, server.cached(prompt[:500]), 500)


def test_requests_that_fit_whole_fill_the_batch_after_a_cut():
    with serving(policy=None, shape="mamba", chunk=1024, model=CountsBatches) as server:
        server.submit(prompt := text(400), **hinted(at(200)))
        for length in 300, 300, 400:  # the last would need a second unfinished prefill
            server.submit(text(length))
        server.run()
        assert server.model.batches == [3, 2]
        assert is_near(server, server.cached(prompt[:200]), 200)


def test_a_cut_that_sglang_would_refuse_for_ever_is_not_asked_for():
    """Deterministic inference ends a chunk only at a multiple of its own size."""
    with serving(policy=None, shape="mamba", chunk=1024) as server:
        request = server.submit(text(600), **hinted(at(200)))
        adder = server._adder(server._batch([]))
        request.req.init_next_round_input(server.cache)
        adder.add_one_req(request.req, False, 512)
        assert adder.can_run_list == [request.req] and request.req.extend_end in (512, 600)
        server.cache.unlock(request.req.lock)
        request.req.lock = None
        server._drop_match(request.req)


@pytest.mark.parametrize("positions", [None, [], 7, [0], [1.5], [True], ["9"], [64, -1]])
def test_bad_positions_are_counted_and_ignored(positions):
    with serving(policy=None, shape="swa") as server:
        server.serve(prompt := text(200), **hinted(action(CHECKPOINT, positions=positions)))
        assert outcomes(server) == {"malformed": 1} and server.cached(prompt[:100]) == 0


def test_the_first_and_the_last_three_count_and_one_past_the_prompt_is_its_end(caplog):
    with serving(policy=None, shape="swa", chunk=1024) as server:
        server.serve(prompt := text(900), **hinted(at(500, 100, 200), at(300, 400, 100)))
        assert [server.cached(prompt[:end]) for end in (250, 350, 550)] == [100, 300, 500]
        assert "may ask for 4" in caplog.text
        server.serve(prompt := text(100), **hinted(at(1 << 62)))
        assert server.cached(prompt) == 100


@pytest.mark.parametrize("retains", [False, True])
def test_a_breakpoint_competes_like_any_point_unless_its_conversation_is_retained(retains):
    share = {"UNIFIED_CACHE_RETAIN_SHARE": "0.5"}
    hints = hinted(at(130), *[action(RETAIN, ttl_seconds=600)] * retains)
    with serving(policy=None, shape="mamba", tokens=4096, states=20, environment=share) as server:
        first = server.serve(text(400), 20, **hints)
        server.serve(follow_up(first, 200), 20, **hints)  # this ends the first turn's retain
        flood(server, 40)
        assert server.cached(first.prompt[:130]) == 128 * retains


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
