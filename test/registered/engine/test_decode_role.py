"""The cache on a decode server, which receives prompts and only their last window."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.decode_server import decode_server
from support.in_process.scheduler import follow_up, text
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=15, suite="unit")


def test_a_window_that_never_arrived_is_not_served():
    with decode_server(shape="swa") as server:
        prompt = text(200)
        server.serve(prompt, 2)
        assert server.serve(prompt[:190] + text(1), 2).hit == 0
        assert server.serve(prompt + text(1), 2).hit == 200


def test_a_shorter_prompt_keeps_its_own_window():
    """The longer one has slots for that page, but the prefill server did not fill them."""
    with decode_server(shape="swa", page=16, window=20) as server:
        prompt = text(68)
        server.receive(prompt, 5)
        shorter = server.receive(prompt[:64], 5)
        server.scheduler.run()
        assert not shorter.remaining


def test_a_hit_needs_no_window_where_a_whole_one_arrives():
    with decode_server(shape="swa", page=16) as server:
        first = server.serve(text(320), 2)
        assert server.serve(follow_up(first, 1), 2).hit == 320 - 32
        assert server.engine.used().window == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_that_is_cached_to_its_end(shape):
    with decode_server(shape=shape, strategy="no_buffer") as server:
        prompt = text(128)
        assert [server.serve(prompt, 3).hit for _ in range(2)] == [0, 128]


def test_a_prompt_may_end_anywhere_near_a_place_for_a_state():
    """A decode server matches the last token too, so no token lies past the key."""
    with decode_server(shape="mamba") as server:
        assert not any(server.serve(text(length), 2).remaining for length in range(125, 131))


def test_two_requests_share_a_load_and_keep_the_states_they_received():
    with decode_server(shape="mamba", strategy="no_buffer", server_args=host_tier()) as server:
        first = server.serve(text(100), 5)
        server.engine.link.finish()
        server.scheduler.evict(full=8192)
        assert [server.receive(follow_up(first), 5).hit for _ in range(2)] == [104, 104]


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_forking_prompts_under_eviction(shape, page):
    rng, known, hits = random.Random(0), [text(150)], 0
    small = {"tokens": 3072, "window_tokens": 2048, "states": 24}
    with decode_server(shape=shape, page=page, window=20, **small) as server:
        for _ in range(60):
            past = rng.choice(known[-6:])[:400]
            keep = len(past) - rng.choice([0, 0, 1, 5, 17, 100])
            request = server.receive(past[: max(keep, 1)] + text(rng.choice([0, 1, 40])), 30)
            known.append(follow_up(request, 0))
            hits += request.hit
            while len(server.scheduler.running) > rng.randrange(3):
                server.scheduler.decode(7)
    assert hits > 1000


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
