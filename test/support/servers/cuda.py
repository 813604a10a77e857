"""The KL checks on a GPU. None of this has run on one, so the limits are first guesses."""

import pytest
import torch

from support.servers.kl import OUR_CACHE, KlChecks
from unified_cache.cpu.local_server import Launch, LocalServer


class CudaServer(LocalServer):
    """SGLang's own launcher."""

    def __init__(self, model, args):
        super().__init__(args)
        self.flags = [*args, "--model-path", model]

    def _prepare(self, folder):
        return Launch(["sglang.launch_server", *self.flags], None, {})


class CudaKlChecks(KlChecks):
    model: str
    shape: str
    """What SGLang's log must say of the model."""
    attention_backend = "flashinfer"
    more_flags = ""
    scale = 512
    pool_tokens = 44 * scale

    @classmethod
    def new_server(cls):
        flags = (
            f"--attention-backend {cls.attention_backend} --page-size {cls.grid}"
            f" --max-total-tokens {cls.pool_tokens} --chunked-prefill-size {cls.scale}"
            f" --max-running-requests 4 --mem-fraction-static 0.6 {cls.more_flags}"
        )
        return CudaServer(cls.model, [*OUR_CACHE, *flags.split()])

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        if not torch.cuda.is_available():
            pytest.skip(f"{cls.model} needs a CUDA GPU, and torch finds none")
        with cls.new_server() as server:
            assert cls.shape in server.log()
            yield server


def state_flags(grid):
    """Keep a recurrent state at every page's end, as `KlChecks.grid` assumes."""
    return (
        f"--mamba-radix-cache-strategy extra_buffer --mamba-track-interval {grid}"
        " --max-mamba-cache-size 128"
    )
