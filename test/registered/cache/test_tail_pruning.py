"""KV that no longer leads to a resume point is freed."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import with_margin
from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=15, suite="unit")

SHORT_POOLS = pytest.mark.parametrize(
    ("shape", "pool"),
    [("mamba", "state"), ("swa", "window"), ("swa+mamba", "state"), ("swa+mamba", "window")],
)


def evict_until_gone(server, pool, prefix):
    assert server.cached(prefix) == len(prefix)
    for _ in range(4):
        if server.cached(prefix) == len(prefix):
            server.evict(**{pool: 1})
    assert server.cached(prefix) < len(prefix)


@SHORT_POOLS
def test_up_to_the_root(shape, pool, policy):
    with serving(policy=policy, shape=shape) as server:
        server.serve(with_margin(server, prefix := text(192)))
        evict_until_gone(server, pool, prefix)
        assert server.engine.used() == (0, 0, 0)


@SHORT_POOLS
@pytest.mark.parametrize("checkpoint", ["chunk end", "turn end"])
def test_up_to_a_checkpoint(shape, pool, checkpoint, policy):
    with serving(policy=policy, shape=shape, page=64) as server:
        prompt = text(448)
        if checkpoint == "turn end":
            server.serve(with_margin(server, prompt[:256]))
        server.serve(with_margin(server, prompt))
        assert server.serve(prompt[:256] + text(5)).hit == 256
        server.refuse(server.submit(prompt[:256] + text(5)))  # so it goes last under any policy
        evict_until_gone(server, pool, prompt)
        assert server.engine.used().full == server.cached(prompt) == 256


@pytest.mark.parametrize(("shape", "pool"), [("mamba", "state"), ("swa+mamba", "window")])
def test_up_to_a_branch(shape, pool, policy):
    with serving(policy=policy, shape=shape) as server:
        shared = text(30)  # too short for a checkpoint of its own
        old, new = (server.serve(with_margin(server, shared + text(98))).prompt for _ in range(2))
        assert server.engine.used().full == 30 + 2 * 98
        server.evict(**{pool: 1})
        assert (server.cached(old), server.cached(new)) == (0, 128)
        assert server.engine.used().full == 128


def test_up_to_a_running_request_and_further_once_it_is_gone(policy):
    released = {"SGLANG_OPT_RELEASE_PREFILL_SWA": "1"}
    with serving(policy=policy, shape="swa", environment=released) as server:
        request = server.submit(text(192), 100)
        server.prefill()
        server.decode(40)
        server.decode(1)  # decoding has passed the prompt's window, which is now unlocked
        server.evict(window=4096)
        assert server.engine.protected().full == 192
        server.retract(request)
        assert server.engine.used() == (0, 0, 0)


@SHORT_POOLS
def test_a_fork_still_gets_its_checkpoint_after_the_first_branch_was_pruned(shape, pool, policy):
    with serving(policy=policy, shape=shape, chunk=1024) as server:
        shared = text(256)
        server.serve(shared + text(200))
        server.evict(**{pool: 4096})
        assert server.engine.used().full == 0
        assert [server.serve(shared + text(200)).hit for _ in range(2)] == [0, 256]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
