"""FULL+SWA: a tiny Mellum's logprobs do not depend on the cache."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import tiny_models
from support.servers.kl import OUR_CACHE, KlChecksUnderPressure
from support.servers.oracles import assert_matches_transformers
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=45, suite="nightly")


class TestMellum(KlChecksUnderPressure):
    pool_tokens = 1536
    scale = tiny_models.WINDOW

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("mellum")
        tiny_models.mellum().save_pretrained(folder)
        flags = f"--max-total-tokens {cls.pool_tokens} --chunked-prefill-size 64"
        with CpuServer(folder, [*OUR_CACHE, *flags.split()]) as server:
            assert "hybrid_swa=True hybrid_ssm=False" in server.log()
            yield server

    def test_the_reference_kernels_agree_with_transformers(self, client):
        assert_matches_transformers(client, tiny_models.mellum())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
