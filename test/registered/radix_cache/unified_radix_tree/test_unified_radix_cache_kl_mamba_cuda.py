"""FULL+mamba, on a GPU: Qwen3.5's logprobs do not depend on the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cuda_ci

from support.servers.cuda import CudaKlChecks, state_flags

register_cuda_ci(est_time=300, suite="server")


class TestQwen35(CudaKlChecks):
    model = "Qwen/Qwen3.5-4B"
    shape = "hybrid_swa=False hybrid_ssm=True"
    grid = 64
    more_flags = state_flags(grid)
    max_kl = 0.005


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
