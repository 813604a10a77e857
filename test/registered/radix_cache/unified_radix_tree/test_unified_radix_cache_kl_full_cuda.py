"""FULL, on a GPU: Qwen3's logprobs do not depend on the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cuda_ci

from support.servers.cuda import CudaKlChecks

register_cuda_ci(est_time=300, suite="server")


class TestQwen3(CudaKlChecks):
    model = "Qwen/Qwen3-8B"
    shape = "hybrid_swa=False hybrid_ssm=False"
    max_kl = 0.0025
    resumes_anywhere = True


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
