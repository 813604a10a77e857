"""Slots on their way back to a pool."""

from unified_cache.core.slots import Slots

# Joining pieces takes time for each, and the call that frees them must not stall.
_MOST_PIECES = 32


class Backlog(list[Slots]):
    """What a component has given up, in pieces, until the caller frees it and clears the list."""

    __slots__ = ("is_due", "size", "slack")

    def __init__(self) -> None:
        self.size = 0
        self.slack = 0
        """How many slots may wait for the next free, which costs the same with them as without."""
        self.is_due = False

    def add(self, slots: Slots, count: int) -> None:
        self.append(slots)
        self.size += count
        self.is_due = self.size > self.slack or len(self) >= _MOST_PIECES

    def take_one(self) -> Slots:
        """Use a slot again, in place of freeing it. Each piece must be a single slot."""
        self.size -= 1
        return self.pop()

    def clear(self) -> None:
        super().clear()
        self.size, self.is_due = 0, False
