"""Public reports of hits that were lost with memory to spare."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import prompt_point
from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=15, suite="unit")

LONG = {"page": 64, "tokens": 1 << 17, "window_tokens": 1 << 16, "max_running": 4}


@pytest.mark.parametrize("shape", ["mamba", "swa+mamba"])
def test_long_prompts_do_not_flush_the_state_pool(policy, shape):
    """https://github.com/sgl-project/sglang/issues/36935

    A state for every chunk is more than the pool holds, and LRU gives up the shallow ones first.
    """
    chunk, fork = 2048, 8192
    with serving(policy=policy, shape=shape, states=48, chunk=chunk, **LONG) as server:
        chains = [server.serve(text(32_768)).prompt for _ in range(3)]
        assert fork - chunk <= server.serve([*chains[0][:fork], *text(100)]).hit <= fork
        hits = [server.serve([*chain, *text(1)]).hit for chain in chains]
        assert hits == [prompt_point(server, 32_768)] * 3


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_early_window_freeing_keeps_a_branch_inside_a_chunk(policy, shape):
    """https://github.com/sgl-project/sglang/issues/36131

    A chunk keeps only its last window, so a branch before that has to get one of its own.
    """
    with serving(policy=policy, shape=shape, chunk=8192, window=128, **LONG) as server:
        shared = text(32_000)
        _, second, third = (server.serve(shared + text(1000)).hit for _ in range(3))
        assert second >= 24_576
        assert third == 32_000


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
