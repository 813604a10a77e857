"""Follows resume points as they age, cached or not, and tells the model what becomes of them.

A *watch* is one wait for a point's next use. It begins when the point is made or used, passes
through stages of age, and ends with a use or in old age. A `Valuation` gives each cached point the
worth of its watch.
"""

from collections.abc import Iterator
from math import inf

from unified_cache.core.policies.adaptive.hazards import AGES, STAGES, Hazards
from unified_cache.core.tree.node import Node, Record, previous_point
from unified_cache.core.tree.slots import Untracked
from unified_cache.core.tree.tier import Tier

RECENT = float(1 << 40)
"""More than any rank that comes from a worth."""
_MOST_WATCHES = 1 << 16
# Moving the frontier reorders points, so a long way takes several admissions.
_FRONTIER_STEP = 32
_LIKELY = 1 / 16
_MILESTONES = tuple(enumerate(AGES))[1:-1]


class Watch(Untracked):
    """One wait for a point's next use."""

    hazards: Hazards
    group: int
    born: int = 0
    """The admission at which it began to age, or 0 if it has not."""
    stage: int = 0
    open: bool = True
    likely: bool = True
    points: int = 0
    """How many cached points it values."""
    mark: int = 0
    """The mark of the request that made or last used the point."""
    is_recent: bool = False
    """Whether it lies past the frontier, where the order is LRU's."""
    yields: bool = False
    """Whether it is ranked by its worth even there, until the frontier goes back past it."""
    is_forgone: bool = False
    """Whether the learned order has dropped or skipped its point."""
    peer: "Watch | None" = None
    """The next watch that began at the same admission."""

    def value(self) -> float:
        """Its worth, or where the order is LRU's, `RECENT` plus the time since which it waits."""
        return RECENT + (self.born or inf) if self.is_recent else self.worth()

    def worth(self) -> float:
        hazards = self.hazards
        if self.born < hazards.since and self.born:
            # The traffic has shifted since it began, so its traits no longer tell anything.
            return hazards.plain_curve(self.group)[self.stage]
        return hazards.curves[self.group][self.stage]

    def chance(self) -> float:
        return self.hazards.curves[self.group][-1]

    def close(self, used: bool) -> None:
        if used and self.open and not 0 < self.born < self.hazards.since:
            at = self.group * STAGES + self.stage
            self.hazards.uses[at] += 1
            if not self.born:
                self.hazards.trials[at] += 0.5
        self.open = False


def watch_of(record: Record | None) -> Watch | None:
    """The wait for the point's next use."""
    return None if record is None else record.policy_data  # type: ignore[return-value]


class Watches:
    """A stage counts as half a trial on entry and half on leaving unused: on average, a point that
    is still in it, or was used in it, has been there for half of it.
    """

    def __init__(self) -> None:
        self.now = 1
        self.frontier = 0
        self._cohorts: dict[int, Watch] = {}
        self._oldest = 1
        self._count = 0

    def start(self, watch: Watch) -> None:
        now = watch.born = self.now
        watch.likely = watch.chance() >= _LIKELY
        watch.is_recent = self.frontier < now and not watch.yields
        if watch.open:
            watch.hazards.trials[watch.group * STAGES] += 0.5
        watch.peer, self._cohorts[now] = self._cohorts.get(now), watch
        self._count += 1

    def tick(self) -> list[Watch]:
        """Age everything by one admission. Return the cached watches whose worth is out of date."""
        now = self.now = self.now + 1
        cohorts, aged = self._cohorts, []
        for stage, age in _MILESTONES:
            if age >= now:
                break
            watch = cohorts.get(now - age)
            while watch is not None:
                watch.stage = stage
                if watch.open and watch.born >= watch.hazards.since:
                    trials, at = watch.hazards.trials, watch.group * STAGES + stage
                    trials[at - 1] += 0.5
                    trials[at] += 0.5
                # Points that are unlikely to be used are ranked again only at every third stage.
                if watch.points and not watch.is_recent and (watch.likely or stage % 3 == 0):
                    aged.append(watch)
                watch = watch.peer
        while now - self._oldest >= AGES[-1] or self._count > _MOST_WATCHES:
            for watch in list(self._cohort(self._oldest)):
                self._count -= 1
                watch.stage, watch.open, watch.is_recent, watch.peer = STAGES, False, False, None
                aged.append(watch)
            cohorts.pop(self._oldest, None)
            self._oldest += 1
        return aged

    def move_frontier(self, target: int) -> list[Watch]:
        """Return the cached watches that it has passed."""
        before = self.frontier
        after = self.frontier = min(max(target, before - _FRONTIER_STEP), before + _FRONTIER_STEP)
        passed: list[Watch] = []
        if after == before:
            return passed
        for born in range(min(before, after) + 1, max(before, after) + 1):
            for watch in self._cohort(born):
                watch.is_recent = after < before
                if watch.points:
                    passed.append(watch)
        return passed

    def _cohort(self, born: int) -> Iterator[Watch]:
        watch = self._cohorts.get(born)
        while watch is not None:
            yield watch
            watch = watch.peer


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

    def dropping(self, point: Node) -> None:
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
