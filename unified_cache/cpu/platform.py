"""The machine as SGLang sees it in CPU mode: its platform, its memory and its ranks."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

from unified_cache.engine import patching

_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"


class WithAllPools:
    """What SGLang would not let a platform from a plugin do."""

    has_shared_memory = True

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == "EAGLE"


class PlainCpuPlatform(WithAllPools, CpuSRTPlatform):
    """For any CPU. SGLang's own CPU platform needs AMX or Arm kernels from `sgl_kernel`."""

    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()  # no Triton and no graphs

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def init_backend(self) -> None:
        # The extra-buffer strategies pin memory without asking the platform, which needs a GPU.
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor


def fixed_memory(memory: int) -> dict[str, object]:
    """Stand-ins by which SGLang finds `memory` bytes for its pools, in place of what it measures.

    `_profile_available_bytes` must also be told that 0 bytes were free before the weights loaded.
    """
    return {
        f"{_CONFIGURATOR}.get_available_gpu_memory": lambda *_, **__: memory / (1 << 30),
        f"{_CONFIGURATOR}.mm_runtime_reservation_gb": lambda **_: 0,
        # SGLang collects garbage only to make its measurement exact.
        f"{_CONFIGURATOR}.gc": SimpleNamespace(collect=lambda: None),
    }


def install_fixed_memory(memory: int) -> None:
    for target, value in fixed_memory(memory).items():
        patching.replace(target, value)
    patching.wrap(
        f"{_CONFIGURATOR}.KVCacheConfigurator._profile_available_bytes",
        lambda profile: lambda configurator, _: profile(configurator, 0),
    )


def _without_gpu_collectives(create_group: Callable[..., object]) -> Callable[..., object]:
    def create(*args: object, **options: object) -> object:
        return create_group(*args, **options | {"use_custom_allreduce": False})

    return create


def install_ranks() -> None:
    """Let several ranks run, whatever the number of cores."""
    # SGLang wants a NUMA node for each rank, or a list of cores. Here the ranks share all cores.
    patching.replace("sglang.srt.distributed.bootstrap._bind_threads_if_cpu", lambda **_: None)
    patching.replace("sglang.srt.distributed.bootstrap._init_cpu_threads_env", lambda **_: None)
    patching.wrap(
        "sglang.srt.distributed.parallel_state.init_model_parallel_group", _without_gpu_collectives
    )
    # DP attention has branches for SGLang's own CPU platform.
    patching.replace("sglang.srt.model_executor.forward_batch_info._is_cpu", True)
    patching.replace("sglang.srt.distributed.parallel_state._is_cpu", True)
    patching.replace("sglang.srt.distributed.parallel_state.is_shm_available", lambda *_: False)
    # It pads a batch with requests of this length.
    attention = patching.resolve("sglang.srt.layers.attention.base_attn_backend.AttentionBackend")
    attention.get_cpu_graph_seq_len_fill_value = lambda _: 1
    dp_attention = "sglang.srt.layers.dp_attention"
    patching.replace(f"{dp_attention}.memcpy_func", patching.resolve(f"{dp_attention}.memcpy_cpu"))
