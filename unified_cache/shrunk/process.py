"""The process that `ShrunkServer` starts: `process KERNELS FOLDER [SGLang's flags]`."""

import os
import sys
from functools import partial
from importlib import import_module

import torch

from unified_cache.cpu.local_server import MEMORY_VARIABLE, read_config
from unified_cache.cpu.process import fork_workers, register_model, serve
from unified_cache.engine import patching
from unified_cache.shrunk.config import ShrunkModel
from unified_cache.shrunk.server import HOST_TIER_FLAG, TYPED_VARIABLE, Kernels


def hide_cuda_libraries() -> None:
    """SGLang asks once whether it has CUDA, and then imports sglang-kernel and FlashInfer."""
    version, torch.version.cuda = torch.version.cuda, None
    patching.resolve("sglang.srt.utils.is_cuda")()
    torch.version.cuda = version


def _leave_out_own_sizes() -> None:
    """So the pools share one memory wherever the whole model's would."""
    from unified_cache.engine.flags import flag_of
    from unified_cache.sizing import sharing

    if (typed := os.environ.get(TYPED_VARIABLE)) is not None:
        sharing.SIZES = [size for size in sharing.SIZES if flag_of(size) in typed.split()]


def _adapt_sglang(kernels: str, folder: str, *flags: str) -> None:
    model = ShrunkModel(read_config(folder))
    if kernels == Kernels.TRITON:
        hide_cuda_libraries()
    import_module("sglang")  # before our platform, which it imports
    from unified_cache.cpu.platform import install_fixed_memory
    from unified_cache.shrunk import interpreter, layers, platform, stand_in, weights

    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.install()
    if kernels == Kernels.INTERPRETED:
        platform.install_on_cpu()
        fork_workers()
    elif kernels == Kernels.TRITON:
        platform.install_on_gpu(HOST_TIER_FLAG in flags)
    install_fixed_memory(int(os.environ[MEMORY_VARIABLE]))
    _leave_out_own_sizes()
    weights.install(has_draft=any(flag.startswith("--speculative-algo") for flag in flags))
    layers.install_text_only()
    layers.install_even_windows()
    if model.has_stand_in:
        stand_in.install(model.architecture)
        return
    # SGLang serves some architectures with the class of another.
    config = patching.resolve("sglang.srt.configs.model_config.get_config")(folder, False, None)
    if not register_model(config.architectures[0]):
        raise ValueError(f"SGLang has no model class for {model.architecture}.")
    if kernels != Kernels.INSTALLED:
        layers.install_triton_only()


if __name__ == "__main__":
    serve(partial(_adapt_sglang, *sys.argv[1:]), sys.argv[3:])
elif __name__ == "__mp_main__":  # a worker that was spawned, since CUDA cannot be forked
    _adapt_sglang(*sys.argv[1:])
