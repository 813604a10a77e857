"""Protects the resume points that queued requests are waiting for."""

from collections import OrderedDict

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.tier import Tier

# Nothing tells us when a request leaves the queue unserved, so protection lapses unless renewed.
_LASTS_ADMISSIONS = 256
_MOST_POINTS = 1024


class Waiting:
    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._admissions = 0
        self._renewed: OrderedDict[Node, int] = OrderedDict()

    def protect(self, point: Node) -> None:
        """No clock moves: a request that waits has used nothing yet."""
        if not point.end:
            return
        if point not in self._renewed:
            self._tier.protections.add(point, Protection.QUEUED)
        self._renewed[point] = self._admissions
        self._renewed.move_to_end(point)
        if len(self._renewed) > _MOST_POINTS:
            self._lapse(next(iter(self._renewed)))

    def leave(self, point: Node | None) -> None:
        """A request no longer waits for the point. Any other that does will say so again."""
        if point is not None and point in self._renewed:
            self._lapse(point)

    def admitted(self, point: Node) -> None:
        """A request that waited for the point has left the queue."""
        self._admissions += 1
        self.leave(point)
        while self._renewed:
            oldest = next(iter(self._renewed))
            if self._admissions - self._renewed[oldest] < _LASTS_ADMISSIONS:
                break
            self._lapse(oldest)

    def _lapse(self, point: Node) -> None:
        del self._renewed[point]
        self._tier.protections.add(point, Protection.QUEUED, -1)
        self._tier.reorder(point)
