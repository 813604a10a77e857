"""Runs a real SGLang server on the CPU, on loopback, for as long as a `with` block lasts."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from unified_cache.cpu.exact import ARCHITECTURE, ExactModel
from unified_cache.cpu.local_server import Launch, LocalServer, ServerError, read_config

__all__ = ["CpuServer", "ServerError"]

_DEFAULT_FLAGS = (
    *("--dtype", "float32"),
    *("--attention-backend", "torch_native"),
    "--skip-server-warmup",
    "--sleep-on-idle",
)
# Left alone, SGLang would size its pools to fill the machine's memory.
_SIZE_FLAGS = (
    *("--max-total-tokens", "8192"),
    *("--max-mamba-cache-size", "64"),
    *("--max-running-requests", "4"),
)


class CpuServer(LocalServer):
    """An SGLang server for an `ExactModel`, a model folder or a Hugging Face name.

    `args` are further SGLang flags and `env` further environment variables; both override our
    defaults. Without a `port`, the server takes a free one. Given `memory`, in bytes, it divides
    that between its pools as it would on a GPU.
    """

    def __init__(
        self,
        model: ExactModel | str | os.PathLike[str],
        args: Iterable[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__(args, env=env, port=port, memory=memory)
        self._model = model

    def _prepare(self, folder: Path) -> Launch:
        model = self._model
        path = str(model.save(folder / "model") if isinstance(model, ExactModel) else model)
        architecture = read_config(path)["architectures"][0]
        flags = [*_DEFAULT_FLAGS, *(() if self.memory else _SIZE_FLAGS)]
        if architecture == ARCHITECTURE:
            flags += ["--load-format", "dummy"]
        if Path(path).is_dir() and not any(Path(path).glob("tokenizer*")):
            flags += ["--skip-tokenizer-init"]
        flags += [*self.args, "--model-path", path, "--device", "cpu"]
        words = ["unified_cache.cpu.process", architecture, *flags]
        return Launch(words, "unified_cache.cpu:platform_class", {"CUDA_VISIBLE_DEVICES": ""})
