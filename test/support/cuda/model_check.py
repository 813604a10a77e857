"""Puts the model check on the stand-in device. Call `install` before SGLang is imported."""

from functools import wraps

from support.cuda import copies, runtime, streams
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

    from support.in_process.scheduler_oracle import Oracle
    from support.model_check.reference import Reference
    from unified_cache.cpu.kernels import memory
    from unified_cache.engine import patching
    from unified_cache.shrunk import interpreter
    from unified_cache.shrunk.platform import TritonOnlyPlatform

    interpreter.install()
    runtime.adapt_sglang()
    type(current_platform).capabilities = TritonOnlyPlatform.capabilities
    memory.bind_host_kernels(copies.KERNELS)
    for module in "mem_cache.l2_transfer", "managers.cache_controller":
        patching.replace(f"sglang.srt.{module}.device_module", torch.cuda)
    # Here `replay.host.Link` orders the copies, and a wait for one moves its data.
    streams.Stream.wait_stream = lambda *_: None
    streams.Stream.wait_event = lambda _, event: event.synchronize()
    # The checks read every slot, which is quicker without the device's bookkeeping.
    Reference.check = _after_the_backups(Reference.check)
    for owner, names in (Reference, ("device", "host")), (Oracle, ("decode", "track")):
        for name in names:
            setattr(owner, name, _on_the_host(getattr(owner, name)))
