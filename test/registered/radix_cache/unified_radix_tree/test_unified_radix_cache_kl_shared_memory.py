"""The KL checks on shared memory, where pages move about as the pools trade."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import tiny_models
from support.servers.kl import OUR_CACHE, KlChecksUnderPressure
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=150, suite="nightly")


class OnSharedMemory(KlChecksUnderPressure):
    flags: str

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        flags = f"--enable-unified-memory --max-total-tokens {cls.pool_tokens} {cls.flags}"
        model = cls.model(tmp_path_factory.mktemp("model"))
        with CpuServer(model, [*OUR_CACHE, *flags.split()]) as server:
            assert Client(server.url).server_info()["unified_cache"]["shared_memory"]
            yield server


def tracked(grid):
    strategy = "--mamba-radix-cache-strategy extra_buffer"
    return f"{strategy} --page-size {grid} --mamba-track-interval {grid}"


class TestMellum(OnSharedMemory):
    pool_tokens, scale = 1536, tiny_models.WINDOW
    flags = "--chunked-prefill-size 64"

    @staticmethod
    def model(folder):
        tiny_models.mellum().save_pretrained(folder)
        return folder


class TestQwen35(OnSharedMemory):
    pool_tokens, grid, scale = 2560, 64, 56
    flags = f"--max-mamba-cache-size 36 --chunked-prefill-size 192 {tracked(grid)}"

    @staticmethod
    def model(folder):
        tiny_models.qwen3_5().save_pretrained(folder)
        return folder


class TestExactModel(OnSharedMemory):
    max_kl, pool_tokens, grid, scale = 0, 2304, ExactModel().mamba_chunk_size, 48
    flags = f"--max-mamba-cache-size 48 --chunked-prefill-size 64 {tracked(grid)}"

    @staticmethod
    def model(_):
        return ExactModel("MSFMSF")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
