"""Makes torch and Triton behave as if the machine had one CUDA GPU. It cannot be undone.

Tensors are in `tensors.py`, streams in `streams.py`, and the host tier's kernels in `copies.py`.
Triton's interpreter runs the other kernels. Compiled kernels and CUDA graphs are beyond it.
"""

import os
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from support.cuda import findings, streams
from support.cuda.tensors import CUDA, Device, as_host_tensors, is_on_device, tensors_in

_MEMORY = 80 << 30
_PROPERTIES = SimpleNamespace(
    name="stand-in",
    uuid="stand-in",
    major=9,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=1,
    is_integrated=False,
)
_HOST_MEMORY = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
_ANSWERS = {
    "device_count": 1,
    "current_device": 0,
    "default_stream": streams.DEFAULT,
    "get_device_name": _PROPERTIES.name,
    "get_device_properties": _PROPERTIES,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "mem_get_info": (_MEMORY, _MEMORY),
    "cudart": _HOST_MEMORY,
    "device": nullcontext(),
    "is_current_stream_capturing": False,
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
    **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats", "_lazy_init")),
}


def _answer(value, *_, **__):
    return value


def _launching(call):
    def launch(executor, *args, **options):
        name = executor.fn.__name__
        with as_host_tensors():
            findings.launched(name)
            given = tensors_in([*args, *options.values()])
            if any(tensor.numel() and not is_on_device(tensor) for tensor in given):
                findings.note(findings.DEVICE_MIX_UP, f"a host pointer for {name}")
            return call(executor, *args, **options)

    return launch


def _watching(access, mask_at, writes):
    def run(builder, pointers, *args, **options):
        addresses, mask = np.broadcast_arrays(pointers.data, args[mask_at].data)
        streams.touch(addresses[mask], writes, "a Triton kernel")
        return access(builder, pointers, *args, **options)

    return run


def _over_gloo(create, *args, **options):
    return create(*args, **options | {"backend": "gloo", "pg_options": None, "device_id": None})


def install(*, is_available):
    """Call this before SGLang is imported. With `is_available`, torch also says it has a GPU."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    GridExecutor.__call__ = _launching(GridExecutor.__call__)
    builder = InterpreterBuilder
    builder.create_masked_load = _watching(builder.create_masked_load, 0, writes=False)
    builder.create_masked_store = _watching(builder.create_masked_store, 1, writes=True)
    torch.Tensor.record_stream = partial(_answer, None)
    # With no driver, Triton names the CPU as its target, and SGLang then asks `torch.cpu`.
    torch.cpu.device = partial(_answer, nullcontext())
    cuda = vars(torch.cuda)
    cuda |= {name: partial(_answer, value) for name, value in _ANSWERS.items()}
    cuda |= {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.StreamContext,
        "StreamContext": streams.StreamContext,
        "current_stream": streams.current,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
    }
    if is_available:
        torch.cuda.is_available = partial(_answer, True)
        torch.accelerator.current_accelerator = partial(_answer, CUDA)
        for name in "init_process_group", "new_group":
            setattr(torch.distributed, name, partial(_over_gloo, getattr(torch.distributed, name)))
    Device().__enter__()


def adapt_sglang():
    from unified_cache.engine import patching

    def refuse(**_):
        raise RuntimeError("the stand-in device cannot run a compiled kernel")

    patching.replace("sglang.kernels.jit.utils.compile.ninja.build", refuse)
    pools = "sglang.srt.mem_cache.pool_host"
    patching.replace(f"{pools}.common._resolve_device_accessible_ptr_fn", lambda: None)
    patching.replace(f"{pools}.base.HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)
