"""A resume point serves a request that lacks its last tokens, for as long as that pays."""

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


ROOMY = {"chunk": 4096, "tokens": 1 << 17, "window_tokens": 1 << 16, "states": 512, "context": 8192}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dropped", [100, 300])
def test_the_margin_grows_to_where_clients_leave_their_prompts(shape, dropped):
    with traffic(None, shape=shape, **ROOMY) as server:
        prompts = (server.serve(text(3000 + 7 * number)).prompt for number in range(12))
        hits = [server.serve([*prompt[:-dropped], *text(30)]).hit for prompt in prompts]
    assert hits[0] == 0
    assert min(hits[6:]) >= 3000 - 2 * dropped - 64


@pytest.mark.parametrize("page", [1, 64])
def test_an_outputs_window_reaches_back_to_where_clients_leave_it(page):
    def next_turn(server):
        turn = server.serve(text(100), 3000)
        return server.serve([*turn.prompt, *turn.output[:-400], *text(30)]).hit

    with traffic(None, shape="swa", page=page, **ROOMY) as server:
        hits = [next_turn(server) for _ in range(8)]
    assert hits[0] <= 100
    assert set(hits[4:]) == {2700 - 2700 % page}


def test_a_margin_leaves_a_prefill_room_in_a_tiny_window_pool():
    pools = {"window_tokens": 384, "chunk": 128, "page": 16}
    with traffic(None, shape="swa", **ROOMY | pools) as server:
        for _ in range(12):
            prompt = server.serve(text(7000)).prompt
            assert server.serve([*prompt[:-400], *text(30)]).remaining == 0


def test_one_early_exit_does_not_cost_every_prompt_its_end():
    with traffic(None, shape="mamba", **ROOMY) as server:
        server.serve([*server.serve(text(4000)).prompt[:-900], *text(30)])
        prompt = server.serve(text(4000)).prompt
        assert server.serve([*prompt, *text(30)]).hit == 3968


def test_a_long_margin_ends_with_its_habit():
    with traffic(None, shape="mamba", **ROOMY) as server:

        def hit(dropped):
            prompt = server.serve(text(2080)).prompt
            return server.serve([*prompt[: 2080 - dropped], *text(30)]).hit

        assert [hit(100) for _ in range(8)][-1] == 1920
        assert [hit(0) for _ in range(64)][-1] == 2048


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
