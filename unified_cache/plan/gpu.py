"""Lets SGLang settle a launch line's defaults as it would on an H100, with no GPU at hand."""

from collections.abc import Iterator
from contextlib import contextmanager

from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.runtime_context import override_platform

from unified_cache.replay import stand_ins

_CAPABILITY = 9, 0
_MIB = 80 << 10


@contextmanager
def h100() -> Iterator[None]:
    QUANTIZATION_METHODS.setdefault("mxfp4", Mxfp4Config)  # SGLang lists it only on a GPU
    with (
        override_platform(
            is_cuda=True,
            is_sm90=True,
            is_hopper_with_cuda_12_3=True,
            is_sm100=False,
            is_sm100_or_sm110=False,
            is_sm110=False,
            is_sm120=False,
            is_blackwell=False,
            has_flashinfer=True,
            device_sm=90,
            device_capability=_CAPABILITY,
        ),
        stand_ins.replaced(
            {
                "torch.cuda.get_device_capability": lambda *_: _CAPABILITY,
                "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity": lambda _: _MIB,
            }
        ),
    ):
        yield
