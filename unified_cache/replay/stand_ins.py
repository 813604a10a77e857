"""What a replay puts in place of the parts of SGLang that need a GPU or a model."""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Self

import numpy as np
from torch import Tensor

from unified_cache.cpu import hicache
from unified_cache.replay.release import BATCHES, SHARED_POOLS


@contextmanager
def installed() -> Iterator[None]:
    replacements = {
        "sglang.srt.mem_cache.allocator.paged.alloc_extend_naive": extend_pages,
        SHARED_POOLS.extend_kernel: _ExtendKernel(),
        **BATCHES.stand_ins,
        **hicache.replacements(),
    }
    gpu_only = hicache.kernels()
    with ExitStack() as undo:
        for target, value in (gpu_only | replacements).items():
            path, _, name = target.rpartition(".")
            owner = pkgutil.resolve_name(path)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            elif target in gpu_only:
                undo.callback(delattr, owner, name)
            else:
                raise RuntimeError(f"a replay needs {target}, which this SGLang lacks.")
            setattr(owner, name, value)
        yield


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Also undoes whatever SGLang sets meanwhile."""
    before = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def extend_pages(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free: Tensor, out: Tensor, page: int, _: str
) -> None:
    """Stands in for the paged allocator's CPU kernel: the same slots, several times sooner."""
    slots, free_pages, offsets = out.numpy(), free.numpy(), np.arange(page)
    at = used = 0
    for start, end, last in zip(starts.tolist(), ends.tolist(), last_slots.tolist(), strict=True):
        head = min(end - start, -start % page)
        rest = end - start - head
        pages = free_pages[used : used + -(-rest // page)]
        slots[at : at + head] = last + 1 + offsets[:head]
        slots[at + head : at + head + rest] = (pages[:, None] * page + offsets).ravel()[:rest]
        at, used = at + head + rest, used + len(pages)


class _ExtendKernel:
    """The same for shared pools, which launch it as a Triton kernel."""

    def __getitem__(self, _grid: object) -> Self:
        return self

    def __call__(
        self, starts: Tensor, ends: Tensor, last: Tensor, free: Tensor, out: Tensor, *sizes: int
    ) -> None:
        extend_pages(starts, ends, last, free, out, sizes[-1], "cpu")
