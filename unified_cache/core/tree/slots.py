"""Slots, the pools that they index, and the backlog in which they wait to be freed."""

import ctypes
import gc
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from msgspec import Struct

T = TypeVar("T")

# The collector visits this many tensors in under a millisecond, which is not worth a call each.
_FEW = 1024
_gc_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Untracked(Struct, gc=False, eq=False):
    """Hidden from Python's garbage collector, whose pauses grow with the objects that it visits.

    All that exists once for each resume point is such a class. The collector cannot free a cycle
    through one, so whoever makes a cycle must break it. They are also built without running any
    Python, which suits a request's short-lived values.
    """


def untracked(slots: T, others: int = _FEW) -> T:
    """Hide what refers to nothing, such as a tensor of slots, if its owner has many `others`."""
    if others >= _FEW and gc.is_tracked(slots):
        _gc_untrack(slots)
    return slots


# Pools are numbered. A model with several window pools continues from WINDOW.
FULL, STATE, WINDOW = range(3)


class Slots(Protocol):
    """Indices into a pool. They may be on a device: the core slices and joins them, never reads."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


class Borrowed(Untracked):
    """Stands for KV that another tier holds. See `loans.py`."""

    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice, /) -> "Borrowed":
        return Borrowed(len(range(self.length)[part]))


Join = Callable[[list[Slots]], Slots]
"""Concatenates slots into new memory."""

NO_SLOTS: Slots = ()

# Joining pieces takes time for each, and the call that frees them must not stall.
_MOST_PIECES = 32


class Backlog(list[Slots]):
    """What a component has given up, in pieces, until the caller frees it and clears the list."""

    __slots__ = ("is_due", "kept", "size", "slack")

    def __init__(self) -> None:
        self.size = 0
        self.slack = 0
        """How many slots may wait for the next free, which costs the same with them as without."""
        self.kept = 0
        """How many of them stay when the others are freed."""
        self.is_due = False

    def keep(self, count: int) -> None:
        """Have all but `count` slots freed now."""
        self.kept = count
        self.is_due = self.size > count

    def add(self, slots: Slots, count: int) -> None:
        self.append(slots)
        self.size += count
        self.is_due = self.size > self.slack + self.kept or len(self) >= _MOST_PIECES

    def take_one(self) -> Slots:
        """Use a slot again, in place of freeing it. Each piece must be a single slot."""
        self.size -= 1
        self.is_due = self.size > self.slack
        return self.pop()

    def clear(self) -> None:
        super().clear()
        self.size, self.kept, self.is_due = 0, 0, False
