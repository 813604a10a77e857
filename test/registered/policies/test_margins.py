"""A prompt's resume point serves a request that lacks its last tokens, for as long as that pays."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.in_process.points import MARGIN
from support.in_process.scheduler import TRACK_INTERVAL, serving, text
from support.in_process.traffic import traffic

register_cpu_ci(est_time=15, suite="unit")

SHAPES = ["swa", "mamba", "swa+mamba"]


def step(shape, page):
    return max(page, TRACK_INTERVAL) if "mamba" in shape else page


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("page", [1, 16, 64, 128])
@pytest.mark.parametrize("eagle", [False, True])
def test_a_next_turn_that_rewrites_the_tail_resumes_just_before_it(shape, page, eagle):
    arguments = {"mamba_track_interval": step("mamba", page)}
    settings = {"shape": shape, "page": page, "eagle": eagle, "server_args": arguments}
    with serving(policy=None, **settings) as server:
        # In one chunk and in several, and ending on the grid, just past it and well past it.
        for length in (256, 257, 260, 230, 640, 643, 656):
            prompt = server.serve(text(length), 100).prompt
            kept = length - MARGIN - server.engine.cache.tree_core.is_eagle
            hit = server.serve([*prompt[:-MARGIN], *text(50)]).hit
            assert hit == kept - kept % step(shape, page), length


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("policy", "hit"), [(None, 192), ("lru", 0)])
def test_the_second_sample_of_a_prompt_that_fills_its_last_page_hits(shape, policy, hit):
    with serving(policy=policy, shape=shape, page=64, chunk=1024) as server:
        prompt = server.serve(text(256)).prompt
        # A window is kept for that under any policy.
        assert server.serve(prompt).hit == (hit if "mamba" in shape else 192)


def hits_of_second_turns(server, count, dropped):
    prompts = (server.serve(text(258)).prompt for _ in range(count))
    return [server.serve([*prompt[: 258 - dropped], *text(30)]).hit for prompt in prompts]


def test_a_state_keeps_a_margin_only_while_next_turns_need_one():
    with traffic(None, shape="mamba", chunk=1024, tokens=1 << 16, states=512) as server:
        whole = hits_of_second_turns(server, 40, dropped=0)
        assert (whole[0], set(whole[4:])) == (256 if SPLITS_PREFILL_AT_A_FORK else 192, {256})
        rewritten = hits_of_second_turns(server, 40, dropped=5)
        assert (rewritten[0], set(rewritten[2:])) == (0, {192})


@pytest.mark.parametrize("policy", [None, "lru"])
def test_a_turn_whose_state_went_to_a_fork_does_not_cost_every_later_turn_its_own(policy):
    with traffic(policy, shape="mamba", chunk=2048, tokens=1 << 16, states=512) as server:
        system = text(256)
        server.serve(system + text(100))
        history = server.serve(system + text(100)).prompt
        for _ in range(2):
            before, turn = len(history), server.serve([*history, *text(256)])
            history = turn.prompt
        assert turn.hit == before - before % 64


def test_the_margin_that_a_turn_missed_is_no_fork():
    with traffic(None, shape="mamba", chunk=2048, tokens=1 << 16, states=512) as server:
        history = text(258)
        for _ in range(3):
            before, turn = len(history) - 256, server.serve(history, 100)
            history = history + text(256)
        assert turn.hit >= before - 2 - 64


def test_a_window_serves_both_kinds_of_next_turn_while_its_pool_has_room():
    with traffic(None, shape="swa", tokens=1 << 16, window_tokens=1 << 15) as server:
        assert set(hits_of_second_turns(server, 20, dropped=0)) == {256}
        assert set(hits_of_second_turns(server, 20, dropped=5)) == {192}


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
