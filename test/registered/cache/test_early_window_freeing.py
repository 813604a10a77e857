"""A chunked prefill frees the window slots that it has left behind."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text

register_cpu_ci(est_time=15, suite="unit")

SWITCHED_OFF = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": "0"}
LONG = 65536


def peak_of_a_long_prefill(policy, **settings):
    sizes = {"tokens": 2 * LONG, "window_tokens": 2 * LONG, "chunk": 8192, "window": 128}
    with serving(policy=policy, **sizes, **settings) as server:
        server.submit(text(LONG), 2)
        peak = 0
        while server.prefill():
            peak = max(peak, server.engine.used().window)
        return peak


@pytest.mark.parametrize(
    ("shape", "page", "eagle"),
    [("swa", 1, False), ("swa", 64, True), ("swa", 1, True), ("swa+mamba", 64, False)],
)
def test_a_64k_prefill_holds_little_more_than_one_chunk(shape, page, eagle, policy):
    assert 8192 <= peak_of_a_long_prefill(policy, shape=shape, page=page, eagle=eagle) < 10_000


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_with_the_switch_off_it_holds_every_slot(shape, policy):
    assert peak_of_a_long_prefill(policy, shape=shape, page=64, environment=SWITCHED_OFF) == LONG


def test_a_prompt_may_be_longer_than_the_window_pool(policy):
    with serving(policy=policy, shape="swa", window_tokens=512) as server:
        assert server.serve(follow_up(server.serve(text(4000)))).hit == 4000


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_with_the_switch_off_it_may_too_while_windows_are_short(policy, shape):
    settings = {"page": 64, "window_tokens": 1024, "environment": SWITCHED_OFF}
    with serving(policy=policy, shape=shape, **settings) as server:
        for _ in range(20):
            prompt = server.serve(text(128)).prompt
            for _ in range(3):
                server.serve([*prompt, *text(1)])
        assert server.serve(follow_up(server.serve(text(4096)))).hit == 4096


@pytest.mark.parametrize("eagle", [False, True])
@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_it_never_shortens_a_follow_up_turns_hit(shape, page, eagle, policy):
    def hits(environment):
        found = []
        settings = {"shape": shape, "page": page, "eagle": eagle, "environment": environment}
        with serving(policy=policy, **settings) as server:
            for length, output in [(511, 1), (512, 1), (513, 2), (530, 150)]:
                first = server.serve(text(length), output)
                found += [server.cached(first.prompt), server.serve(follow_up(first)).hit]
                assert server.flush()
        return found

    with_freeing = hits({})
    assert with_freeing == hits(SWITCHED_OFF)
    assert min(with_freeing) >= 448


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
