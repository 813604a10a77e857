"""FULL+SWA+mamba, on a GPU: a small Inkling's logprobs are the same with and without a hit.

This form cannot use flashinfer. Inkling runs only on fa4 and triton, and with flashinfer SGLang
turns the prefix cache off for deterministic inference.
"""

import sys

import pytest
from sglang.test.ci.ci_register import register_cuda_ci

from support.servers.cuda import CudaKlChecks, state_flags

register_cuda_ci(est_time=300, suite="server")


class TestInkling(CudaKlChecks):
    model = "thinkingmachines/Inkling"
    shape = "hybrid_swa=True hybrid_ssm=True"
    attention_backend = "fa4"
    grid = 128
    more_flags = (
        "--revision test --trust-remote-code --enable-deterministic-inference"
        f" --swa-full-tokens-ratio 1.0 {state_flags(grid)}"
    )
    max_kl = 1e-9


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
