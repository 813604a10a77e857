"""Lets SGLang settle a launch line's defaults as it would on a GPU, with none at hand."""

from collections.abc import Iterator
from contextlib import contextmanager

from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.runtime_context import override_platform

from unified_cache.launch.gpus import assumed_gpu
from unified_cache.replay import stand_ins

_HOPPER, _BLACKWELL = 9, 10


@contextmanager
def on_a_gpu() -> Iterator[None]:
    QUANTIZATION_METHODS.setdefault("mxfp4", Mxfp4Config)  # SGLang lists it only on a GPU
    _, capability, gib = assumed_gpu.get()
    major, minor = capability
    with (
        override_platform(
            is_cuda=True,
            is_sm90=major == _HOPPER,
            is_hopper_with_cuda_12_3=major == _HOPPER,
            is_sm100=major == _BLACKWELL,
            is_sm100_or_sm110=major == _BLACKWELL,
            is_sm110=False,
            is_sm120=False,
            is_blackwell=major == _BLACKWELL,
            has_flashinfer=True,
            device_sm=10 * major + minor,
            device_capability=capability,
        ),
        stand_ins.replaced(
            {
                "torch.cuda.get_device_capability": lambda *_: capability,
                "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity": lambda _: gib << 10,
            }
        ),
    ):
        yield
