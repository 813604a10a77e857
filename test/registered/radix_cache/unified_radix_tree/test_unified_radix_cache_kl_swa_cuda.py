"""FULL+SWA, on a GPU: Mellum 2's logprobs do not depend on the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cuda_ci

from support.servers.cuda import CudaKlChecks

register_cuda_ci(est_time=300, suite="server")


class TestMellum(CudaKlChecks):
    model = "JetBrains/Mellum2-12B-A2.5B-Thinking"
    shape = "hybrid_swa=True hybrid_ssm=False"
    more_flags = "--swa-full-tokens-ratio 1.0"
    max_kl = 0.03  # rounding can send a token to another expert
    scale = 1024  # so that conversations outgrow the window
    pool_tokens = 44 * scale


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
