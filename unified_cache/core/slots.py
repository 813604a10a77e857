"""Slots, and the pools that they index."""

from collections.abc import Callable
from typing import Protocol, Self

from unified_cache.core.untracked import Untracked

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
