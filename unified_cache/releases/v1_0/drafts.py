"""Mends the slots that a draft with sliding windows writes to, in SGLang 1.0.

Outside a CUDA graph, each draft step takes one column of the batch's slots. That is a strided view,
and SGLang stops the server rather than hand one to its KV kernels. Any cache is affected.
"""

from collections.abc import Callable

from torch import Tensor


def contiguous_slots(select: Callable[..., Tensor | None], *args: object) -> Tensor | None:
    slots = select(*args)
    return None if slots is None else slots.contiguous()
