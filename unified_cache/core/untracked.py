"""Keeps what the cache holds for every resume point out of the garbage collector's pauses.

The collector cannot free a cycle that runs through an untracked object: whoever makes such a cycle
must break it.
"""

import ctypes
import gc
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")

# The collector visits this many tensors in under a millisecond, which is not worth a call each.
_FEW = 1024
_gc_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Untracked(Struct, gc=False, eq=False):
    """The collector does not know of these objects, nor of dicts that hold nothing else.

    They are also built without running any Python, which suits a request's short-lived values.
    """


def untracked(slots: T, held: int) -> T:
    """The same for a tensor of slots, which refers to nothing. Its owner has `held` more."""
    if held >= _FEW and gc.is_tracked(slots):
        _gc_untrack(slots)
    return slots
