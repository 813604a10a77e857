"""Puts a `ShrunkServer` that was started for a GPU on the stand-in device."""

import gc
import os
from pathlib import Path

from support.cuda.findings import REPORT_VARIABLE

NO_COPY_KERNELS = "STAND_IN_CUDA_LACKS_SGLANG_KERNEL"
_HERE = Path(__file__).parent


def environment(report, env=os.environ):
    """The server's variables. Its findings go to the file `report`."""
    paths = _HERE / "site", _HERE.parents[1], env.get("PYTHONPATH")
    python_path = os.pathsep.join(map(str, filter(None, paths)))
    return {"PYTHONPATH": python_path, REPORT_VARIABLE: str(report)}


def install():
    """Each of the server's processes calls this as Python starts."""
    from support.cuda import copies, runtime

    runtime.install(is_available=True)
    from unified_cache.shrunk import process

    process.hide_cuda_libraries()
    from unified_cache.engine import patching

    kernels = {} if NO_COPY_KERNELS in os.environ else copies.KERNELS
    patching.replace("unified_cache.shrunk.platform.copy_kernels", lambda: kernels)
    patching.wrap("sglang.srt.managers.scheduler.Scheduler.__init__", _then_watching)
    runtime.adapt_sglang()


def _then_watching(start):
    def start_and_watch(scheduler, *args, **options):
        import torch

        from support.cuda import findings, streams
        from support.cuda.tensors import is_on_device

        with findings.ignored():
            start(scheduler, *args, **options)
        streams.synchronize()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        streams.watch(each.untyped_storage() for each in tensors if is_on_device(each))

    return start_and_watch
