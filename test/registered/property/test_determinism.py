"""Ranks that pick different victims hang, so neither hash order nor the time may decide anything.

https://github.com/lightseekorg/tokenspeed/pull/248
https://github.com/sgl-project/sglang/pull/27489
https://github.com/sgl-project/sglang/issues/28429
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from unified_cache.core.policies import POLICIES

register_cpu_ci(est_time=120, suite="nightly")

STEPS = 10_000


def decide(hash_seed, clock):
    paths = [str(ROOT), str(ROOT / "test"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(paths)}
    process = subprocess.run(
        [sys.executable, "-m", "support.model_check.decisions", clock, str(STEPS), *POLICIES],
        env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout.splitlines()


@pytest.fixture(scope="module")
def logs():
    with ThreadPoolExecutor() as pool:
        return list(pool.map(decide, ["1", "2"], ["frozen", "jumping"]))


@pytest.mark.parametrize("policy", POLICIES)
def test_two_processes_decide_alike_at_every_step(logs, policy):
    first, second = ([line for line in log if line.startswith(f"step {policy} ")] for log in logs)
    assert len(first) == len(second) == STEPS
    for ours, theirs in zip(first, second, strict=True):
        assert ours == theirs
    assert len({line.split()[-1] for line in first}) > STEPS // 4, "too little happened"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
