"""Runs SGLang on a shrunk model: on a GPU if there is one, and otherwise on the CPU."""

import json
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path

from unified_cache.cpu.local_server import Launch, LocalServer
from unified_cache.shrunk.config import ShrunkModel

HOST_TIER_FLAG = "--enable-hierarchical-cache"
TYPED_VARIABLE = "UNIFIED_CACHE_SHRUNK_TYPED"
"""The flags that come from the operator. Other sizes are no reason to keep the pools separate."""
_MEMORY = 1 << 30
"""What SGLang is told is free. The pools that the flags ask for take far less."""
_FLAGS = "--load-format", "dummy", "--skip-tokenizer-init", "--skip-server-warmup"
_TRITON_FLAGS = (
    *("--cuda-graph-backend-decode", "disabled", "--cuda-graph-backend-prefill", "disabled"),
    *("--sampling-backend", "pytorch", "--moe-runner-backend", "triton"),
)


class Kernels(StrEnum):
    INTERPRETED = "interpreted"
    """SGLang's Triton kernels, which Triton's interpreter runs on the CPU."""
    TRITON = "triton"
    """The same kernels, compiled for a GPU. This needs neither sglang-kernel nor FlashInfer."""
    INSTALLED = "installed"
    """Whatever SGLang would run on this GPU, in the model's own precision."""


class ShrunkServer(LocalServer):
    """`args`, `env`, `port` and `memory` are as for `CpuServer`, but no pool has a default size."""

    def __init__(
        self,
        model: ShrunkModel,
        args: Iterable[str] = (),
        *,
        kernels: Kernels = Kernels.INTERPRETED,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__(args, env=env, port=port, memory=_MEMORY if memory is None else memory)
        self._model, self._kernels = model, kernels

    def _prepare(self, folder: Path) -> Launch:
        model, kernels, path = self._model, self._kernels, folder / "model"
        path.mkdir()
        (path / "config.json").write_text(json.dumps(model.config))
        flags = [*_FLAGS, *self._numerics(), *self.args, "--model-path", str(path)]
        words = ["unified_cache.shrunk.process", kernels, str(path), *flags, "--device"]
        if kernels == Kernels.INSTALLED:
            return Launch([*words, "cuda"], None, {})
        if kernels == Kernels.TRITON:
            # Triton would multiply float32 with the 10 bits of TF32.
            env = {"TRITON_F32_DEFAULT": "ieee", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"}
            encoder = "--mm-attention-backend", "sdpa"  # it never runs, but it must be built
            return Launch([*words, "cuda", *encoder], f"{__package__}:triton_platform", env)
        env = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        return Launch(
            [*words, "cpu", "--sleep-on-idle"], f"{__package__}:interpreted_platform", env
        )

    def _numerics(self) -> list[str]:
        if self._kernels == Kernels.INSTALLED:
            return []
        if self._model.has_stand_in:
            backend = "dsv4" if self._model.is_compressed else "dsa"
            return [*_TRITON_FLAGS, "--dtype", "bfloat16", "--attention-backend", backend]
        return [
            *_TRITON_FLAGS,
            *("--dtype", "float32", "--mamba-ssm-dtype", "float32"),
            *("--attention-backend", "triton", "--triton-attention-num-kv-splits", "1"),
        ]
