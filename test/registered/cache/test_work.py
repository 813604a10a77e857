"""Work is counted, never timed: it must not grow with the prefix, nor wait for the device."""

import sys
from statistics import median

import pytest
import torch
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from support.in_process.scheduler_work import WorkMeter
from unified_cache.replay.settings import SHAPES

register_cpu_ci(est_time=20, suite="unit")

ROOMY = {"tokens": 1 << 15, "window_tokens": 1 << 14, "states": 256}


@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
def test_window_work_skips_the_dead_head(shape):
    def window_lines(chunks):
        meter = WorkMeter()
        with serving(policy="lru", shape=shape, page=16, chunk=128, wrap=meter, **ROOMY) as server:
            first = server.serve(text(128 * chunks))  # a node with a dead head for each chunk
            meter.calls.clear()
            assert server.serve(follow_up(first, 100), 70).hit == len(first.prompt)
            server.serve([*first.prompt[:-16], *text(100)])  # where the window is dead
            return sum(work.lines["unified_cache.core.tree.windows"] for work in meter.all())

    assert 0 < window_lines(chunks=60) <= window_lines(chunks=4)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_checkpoint_costs_the_same_deep_in_a_long_prompt_as_in_a_short_one(shape):
    meter = WorkMeter()
    with serving(policy="frequency", shape=shape, page=64, wrap=meter, **ROOMY) as server:
        server.serve(text(256 * 8))
        early = meter.calls["checkpoint"][-6:-1]
        server.serve(text(256 * 80))
        late = meter.calls["checkpoint"][-6:-1]
    for cost, slack in [
        (lambda work: work.lines.total(), 1.1),
        (lambda work: work.elements, 1.1),
        (lambda work: work.peak_bytes, 2),
    ]:
        assert 0 < median(map(cost, late)) <= slack * median(map(cost, early))


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": "full", "page": 16},
        {"shape": "swa", "page": 1},
        {"shape": "swa", "page": 16, "eagle": True},
        {"shape": "mamba", "strategy": "no_buffer"},
        {"shape": "swa+mamba", "page": 16},
        {"shape": "swa+mamba", "page": 16, "strategy": "extra_buffer_lazy"},
    ],
    ids=str,
)
def test_no_slot_is_read_on_the_host(settings, policy):
    meter, pools = WorkMeter(), {"tokens": 2048, "window_tokens": 1024, "states": 12}
    with serving(policy=policy, wrap=meter, max_running=2, **pools, **settings) as server:
        shared = text(200)
        for _ in range(4):
            prompt = shared + text(300)
            first = server.submit(prompt, 70)
            server.serve(prompt, 70)
            server.serve(follow_up(first, 100))
    assert {"match_prefix", "checkpoint", "evict_for_alloc"} <= meter.calls.keys()
    assert [read for work in meter.all() for read in work.host_reads] == []


def test_the_meter_sees_a_host_read():
    meter = WorkMeter()
    meter("read", lambda: torch.ones(1).item())()
    assert meter.calls["read"][0].host_reads == ["item"]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
