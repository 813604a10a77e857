"""The bytes of shared memory that dropping a resume point would free."""

from unified_cache.core.node import Node
from unified_cache.core.slots import FULL, STATE, WINDOW
from unified_cache.core.tier import Tier


class Footprint:
    def __init__(self, device: Tier) -> None:
        self._slot_bytes = device.shape.slot_bytes
        self._windows = device.windows if device.shape.needs_windows else []

    def snapshot(self, saved: int) -> int:
        """`saved` is how far back the previous point is. Where their windows meet, they share."""
        size = self._slot_bytes[STATE]
        for pool, window in enumerate(self._windows, WINDOW):
            size += self._slot_bytes[pool] * (saved if saved < window.length else window.length)
        return size

    def tail(self, point: Node) -> int:
        """The KV that leads only to a leaf is pruned with it."""
        top = point
        while not top.parent.resumable and len(top.parent.children) == 1:
            top = top.parent
        return self._slot_bytes[FULL] * (point.end - top.start)
