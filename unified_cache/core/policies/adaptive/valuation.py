"""Ties the resume points of one tier to the watches that say what they are worth."""

from unified_cache.core.node import Node, previous_point
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.tier import Tier


class Valuation:
    """A watch values one point of a tier: the one that its next use would resume from."""

    def __init__(self, tier: Tier, worths: dict[Node, float], watches: dict[Node, Watch]) -> None:
        """The tables serve all tiers: each node's worth, and the watch that last gave it one."""
        self.points: dict[Watch, Node] = {}
        self._tier = tier
        self._worths = worths
        self._watches = watches

    def assign(self, point: Node, watch: Watch) -> None:
        displaced = self.points.get(watch)
        if displaced is not None and displaced is not point:
            del self._watches[displaced]
            self._revalue(displaced, 0.0)
        self._detach(point)
        watch.points += watch not in self.points
        self.points[watch], self._watches[point] = point, watch
        self._revalue(point, watch.value())

    def refresh(self, watches: list[Watch]) -> None:
        """Their worth has changed."""
        for watch in watches:
            if (point := self.points.get(watch)) is not None:
                self._revalue(point, watch.value())

    def dropping(self, point: Node, short: int | None) -> None:
        """Whoever would have resumed from a dropped point will resume from the one before it."""
        worth = self._worths.pop(point, 0.0)  # a match may make it a point again
        if (watch := self._detach(point)) is not None:
            watch.is_forgone |= not watch.is_recent
            before = previous_point(point)
            if before.end and worth > self._worths.get(before, 0.0):
                self.assign(before, watch)

    def copied(self, copy: Node, candidates: list[Watch | None]) -> None:
        """Give a copy the best of the watches that value nothing deeper in this tier."""
        free = [watch for watch in candidates if watch and self.points.get(watch, copy) is copy]
        if free:
            self.assign(copy, max(free, key=Watch.value))
        else:
            self._worths.pop(copy, None)

    def _detach(self, point: Node) -> Watch | None:
        watch = self._watches.get(point)
        if watch is None or self.points.get(watch) is not point:
            return None
        del self.points[watch]
        watch.points -= 1
        return watch

    def _revalue(self, point: Node, worth: float) -> None:
        before, self._worths[point] = self._worths.get(point, 0.0), worth
        if worth < before:
            self._tier.reorder(point)
