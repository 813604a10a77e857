"""FULL+SWA+mamba: the exact model's KL is 0, with early window freeing on and off.

Both classes play the same conversations and pin every plain follow-up to the same single value of
cached_tokens, so early freeing can shorten none of them.
"""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.kl import OUR_CACHE, KlChecksUnderPressure
from support.oracles import assert_matches_exact_model
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=70, suite="server")

MODEL = ExactModel("MSFMSF")


class TestEarlyFreeingOn(KlChecksUnderPressure):
    early_freeing = "1"
    max_kl = 0
    pool_tokens = 2304
    grid = MODEL.mamba_chunk_size
    scale = 48

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = (
            f"--max-total-tokens {cls.pool_tokens} --max-mamba-cache-size 48"
            f" --page-size {cls.grid} --mamba-track-interval {cls.grid}"
            " --mamba-radix-cache-strategy extra_buffer --chunked-prefill-size 64"
        )
        env = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": cls.early_freeing}
        with CpuServer(MODEL, [*OUR_CACHE, *flags.split()], env=env) as server:
            assert "hybrid_swa=True hybrid_ssm=True" in server.log()
            yield server

    def test_replies_are_the_oracles(self, client):
        assert_matches_exact_model(client, MODEL)


class TestEarlyFreeingOff(TestEarlyFreeingOn):
    early_freeing = "0"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
