"""Puts the model check on the stand-in device. Call `install` before SGLang is imported."""

from functools import wraps

from support.cuda import copies, runtime
from support.cuda.tensors import as_host_tensors


def _on_the_host(function):
    @wraps(function)
    def run(*args, **options):
        with as_host_tensors():
            return function(*args, **options)

    return run


def _after_the_backups(check):
    def run(reference):
        reference.cache.flush_pending_backups()  # the cache's own work belongs on the device
        with as_host_tensors():
            check(reference)

    return run


def install():
    runtime.install(is_available=False)
    import torch
    from sglang.srt.platforms import current_platform
    from sglang.srt.platforms.interface import PlatformCapabilities

    from support.in_process.scheduler_oracle import Oracle
    from support.model_check.reference import Reference
    from unified_cache.cpu.kernels import memory
    from unified_cache.engine import patching
    from unified_cache.shrunk import interpreter

    interpreter.install()
    runtime.adapt_sglang()
    type(current_platform).capabilities = PlatformCapabilities(supports_triton=True)
    memory.bind_host_kernels(copies.KERNELS)
    for module in "mem_cache.l2_transfer", "managers.cache_controller":
        patching.replace(f"sglang.srt.{module}.device_module", torch.cuda)
    # The checks read every slot, which is quicker without the device's bookkeeping.
    Reference.check = _after_the_backups(Reference.check)
    for owner, names in (Reference, ("device", "host")), (Oracle, ("decode", "track")):
        for name in names:
            setattr(owner, name, _on_the_host(getattr(owner, name)))
