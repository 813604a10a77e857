"""FULL+mamba: a tiny Qwen3.5's logprobs do not depend on the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import tiny_models
from support.servers.kl import OUR_CACHE, KlChecksUnderPressure
from support.servers.oracles import assert_matches_transformers
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=60, suite="nightly")


class TestQwen35(KlChecksUnderPressure):
    pool_tokens = 2560
    grid = 64
    scale = 56

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("qwen3_5")
        tiny_models.qwen3_5().save_pretrained(folder)
        flags = (
            f"--max-total-tokens {cls.pool_tokens} --max-mamba-cache-size 36"
            f" --page-size {cls.grid} --mamba-track-interval {cls.grid}"
            " --mamba-radix-cache-strategy extra_buffer --chunked-prefill-size 192"
        )
        with CpuServer(folder, [*OUR_CACHE, *flags.split()]) as server:
            assert "hybrid_swa=False hybrid_ssm=True" in server.log()
            yield server

    def test_the_reference_kernels_agree_with_transformers(self, client):
        assert_matches_transformers(client, tiny_models.qwen3_5())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
