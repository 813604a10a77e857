"""The model check on the stand-in CUDA device, which needs a process of its own."""

import os
import sys
from pathlib import Path

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of

register_cpu_ci(est_time=30, suite="unit")


@pytest.fixture(scope="module")
def outcomes():
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "test")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    program = Path(ROOT, "test/support/cuda/planted.py")
    lines = output_of(sys.executable, "-P", program, env=env).splitlines()
    return dict(line.split(": ", 1) for line in lines if ": " in line)


def test_the_cache_passes_on_sglangs_gpu_branches(outcomes):
    assert outcomes["nothing planted"] == "passed"
    on_gpu_only = {"alloc_extend_kernel", "free_unbind_inplace_kernel", "copy"}
    assert on_gpu_only <= set(outcomes["seen"].split())


@pytest.mark.parametrize("fault", ["device mix-up", "host sync", "blocking upload"])
def test_a_planted_fault_is_caught(outcomes, fault):
    assert f"caught the cache: [('{fault}'" in outcomes[fault]
    assert "pools.py:free_kv" in outcomes[fault]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
