"""The KL checks on real architectures, shrunk, with SGLang's own Triton kernels."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs.families import FAMILIES
from support.servers.kl import OUR_CACHE, KlChecks
from unified_cache.shrunk.config import WINDOW, shrink
from unified_cache.shrunk.server import ShrunkServer

register_cpu_ci(est_time=400, suite="nightly")


class FamilyChecks(KlChecks):
    family: str
    shape: str
    """What SGLang's log must say of the model."""
    flags = "--chunked-prefill-size 64"
    conversations = 2

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = f"--max-total-tokens {cls.pool_tokens} --max-running-requests 4 {cls.flags}"
        with ShrunkServer(shrink(FAMILIES[cls.family]), [*OUR_CACHE, *flags.split()]) as server:
            assert cls.shape in server.log()
            yield server


class TestFull(FamilyChecks):
    family, shape = "qwen3", "hybrid_swa=False hybrid_ssm=False"
    pool_tokens, scale, resumes_anywhere = 256, 8, True
    flags = "--chunked-prefill-size 32"


class TestSwa(FamilyChecks):
    family, shape = "gpt-oss", "hybrid_swa=True hybrid_ssm=False"
    pool_tokens, scale = 1024, WINDOW


class TestMamba(FamilyChecks):
    family, shape = "nemotron-3", "hybrid_swa=False hybrid_ssm=True"
    pool_tokens, scale, grid = 1728, 56, 64
    flags = (
        "--max-mamba-cache-size 36 --page-size 64 --mamba-track-interval 64"
        " --mamba-radix-cache-strategy extra_buffer --chunked-prefill-size 192"
    )


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
