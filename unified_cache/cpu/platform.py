"""An SGLang platform for any CPU: SGLang's own needs AMX or Arm kernels from `sgl_kernel`."""

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class PlainCpuPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()  # no Triton and no graphs

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def init_backend(self) -> None:
        # The extra-buffer strategies pin memory without asking the platform, which needs a GPU.
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
