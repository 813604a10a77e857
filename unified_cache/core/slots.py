"""Slots, and the pools that they index."""

from collections.abc import Callable
from typing import Protocol, Self

# Pools are numbered. A model with several window pools continues from WINDOW.
FULL, STATE, WINDOW = range(3)


class Slots(Protocol):
    """Indices into a pool. They may be on a device: the core slices and joins them, never reads."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


Join = Callable[[list[Slots]], Slots]
"""Concatenates slots into new memory."""

NO_SLOTS: Slots = ()
