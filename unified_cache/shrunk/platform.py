"""The machine as SGLang sees it when Triton is all that it has, on a CPU or on a GPU.

SGLang imports this file before it is whole itself, so most imports wait until they are needed.
"""

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

from unified_cache.cpu.platform import PlainCpuPlatform, WithAllPools, install_ranks
from unified_cache.engine import patching

_COMPILED_ARGMAX = "sglang.kernels.ops.sampling.argmax_jit"
# What SGLang's kernels read to choose their block sizes.
_NO_GPU = SimpleNamespace(
    name="none", major=9, minor=0, multi_processor_count=1, total_memory=0, is_integrated=False
)


class _WithTriton:
    capabilities = PlatformCapabilities(supports_triton=True)

    def get_default_attention_backend(self) -> str:
        return "triton"


class InterpretedPlatform(_WithTriton, PlainCpuPlatform):
    pass


class TritonOnlyPlatform(_WithTriton, WithAllPools, CudaSRTPlatform):
    """A CUDA GPU, on which SGLang's layers take their plain torch paths."""

    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=True, hicache_device_kernels=True)

    def get_group_coordinator_device(self, local_rank: int) -> torch.device:
        return self.get_device(local_rank)


def _allow_built_in_pools() -> None:
    patching.replace(
        "sglang.srt.mem_cache.kv_cache_configurator.reject_out_of_tree_path", lambda *_, **__: None
    )


def install_on_cpu() -> None:
    from unified_cache.cpu.kernels import memory, speculation

    _allow_built_in_pools()
    install_ranks()
    memory.install_host_tier()
    speculation.install_state_commits()
    # SGLang would pad the heads for its own CPU kernels.
    patching.replace(
        "sglang.srt.model_executor.model_runner.adjust_config_with_unaligned_cpu_tp",
        lambda config, *_, **__: config,
    )
    rope = "sglang.srt.layers.rotary_embedding.factory"
    any_rope = patching.resolve(f"{rope}.get_rope")
    patching.replace(f"{rope}.get_rope_cpu", lambda *args: any_rope(*args[:-1]))  # less the device
    # Model code and kernel launchers call these whatever the device.
    torch.cuda.current_stream = torch.cpu.current_stream
    torch.cuda.synchronize = torch.cpu.synchronize
    torch.cuda.current_device = torch.cpu.current_device
    torch.cuda.Stream = lambda *_, **__: torch.cpu.Stream()
    torch.cuda.get_device_properties = lambda *_: _NO_GPU
    torch.cuda.get_device_capability = lambda *_: (_NO_GPU.major, _NO_GPU.minor)
    torch.cpu.device = lambda *_: nullcontext()


def copy_kernels() -> dict[str, object]:
    """SGLang's own kernels for the host tier, or none where sglang-kernel is not installed."""
    if not find_spec("sgl_kernel"):
        return {}
    modules = "sgl_kernel.kvcacheio", "sglang.kernels.ops.mamba.transfer_mamba"
    names = (item for module in modules for item in vars(import_module(module)).items())
    kernels = {name: kernel for name, kernel in names if name.startswith("transfer_")}
    return kernels | {"_is_cuda": True}  # so that the pools use the kernels that they compile, too


def install_on_gpu(has_host_tier: bool) -> None:
    from unified_cache.cpu.kernels import memory

    _allow_built_in_pools()
    if find_spec(_COMPILED_ARGMAX):  # it needs nvcc
        patching.replace(f"{_COMPILED_ARGMAX}.can_argmax", lambda _: False)
    if has_host_tier and (kernels := copy_kernels()):
        memory.bind_host_kernels(kernels)
    else:
        memory.install_direct_copies()
