"""The KL checks on a GPU. None of this has run on one, so the limits are first guesses."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from support.servers.kl import OUR_CACHE, KlChecks
from unified_cache.cpu.server import CpuServer


class CudaServer(CpuServer):
    """SGLang's own launcher. From CpuServer it takes the port, the wait, the log and the stop."""

    def flags(self):
        address = ["--host", "127.0.0.1", "--port", str(self._port)]
        return [*self._args, "--model-path", self._model, *address]

    def _launch(self):
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cuda-")))
        env = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            # torch's rendezvous, gloo and NCCL would otherwise listen beyond loopback.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "no_proxy": f"{os.environ.get('no_proxy', '')},127.0.0.1".lstrip(","),
        }
        self._log_path = folder / "server.log"
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sglang.launch_server", *self.flags()],
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )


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
