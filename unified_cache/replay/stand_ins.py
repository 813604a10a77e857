"""What a replay puts in place of the parts of SGLang that need a GPU or a model."""

import pkgutil
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from unified_cache.cpu import hicache
from unified_cache.cpu.kernels.pages import extend_kernel, extend_pages
from unified_cache.replay.release import release


@contextmanager
def installed() -> Iterator[None]:
    replacements = {
        "sglang.srt.mem_cache.allocator.paged.alloc_extend_naive": extend_pages,
        release().shared_extend_kernel: extend_kernel,
        **release().stand_ins,
        **hicache.replacements(),
    }
    gpu_only = hicache.kernels()
    with replaced(gpu_only | replacements, may_lack=gpu_only):
        yield


@contextmanager
def replaced(values: Mapping[str, object], may_lack: Container[str] = ()) -> Iterator[None]:
    """Set each dotted name for a while."""
    with ExitStack() as undo:
        for target, value in values.items():
            path, _, name = target.rpartition(".")
            owner = pkgutil.resolve_name(path)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            elif target in may_lack:
                undo.callback(delattr, owner, name)
            else:
                raise RuntimeError(f"a replay needs {target}, which this SGLang lacks.")
            setattr(owner, name, value)
        yield
