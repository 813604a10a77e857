"""Follows resume points as they age, cached or not, and tells the model what becomes of them."""

from unified_cache.core.policies.adaptive.hazards import AGES, STAGES, Hazards

_MOST_WATCHES = 1 << 16
_LIKELY = 1 / 16
_MILESTONES = tuple(enumerate(AGES))[1:-1]


class Watch:
    """One wait for a point's next use."""

    __slots__ = ("born", "group", "hazards", "likely", "open", "points", "stage")

    def __init__(self, hazards: Hazards, group: int) -> None:
        self.hazards = hazards
        self.group = group
        self.born = 0
        """The admission at which it began to age, or 0 if it has not."""
        self.stage = 0
        self.open = True
        self.likely = True
        self.points = 0
        """How many cached points it values."""

    def worth(self) -> float:
        hazards = self.hazards
        if self.born < hazards.since and self.born:
            # What its traits mean in the new traffic says nothing about it.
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


class Watches:
    """A stage counts as half a trial on entry and half on leaving unused: on average, a point that
    is still in it, or was used in it, has been there for half of it.
    """

    def __init__(self) -> None:
        self.now = 1
        self._cohorts: dict[int, list[Watch]] = {}
        self._oldest = 1
        self._count = 0

    def start(self, watch: Watch) -> None:
        watch.born, watch.likely = self.now, watch.chance() >= _LIKELY
        if watch.open:
            watch.hazards.trials[watch.group * STAGES] += 0.5
        self._cohorts.setdefault(self.now, []).append(watch)
        self._count += 1

    def tick(self) -> list[Watch]:
        """Age everything by one admission. Return the cached watches whose worth is out of date."""
        now = self.now = self.now + 1
        cohorts, aged = self._cohorts, []
        for stage, age in _MILESTONES:
            if age >= now:
                break
            for watch in cohorts.get(now - age, ()):
                watch.stage = stage
                if watch.open and watch.born >= watch.hazards.since:
                    trials, at = watch.hazards.trials, watch.group * STAGES + stage
                    trials[at - 1] += 0.5
                    trials[at] += 0.5
                # The order of unlikely points matters too little to mend at every stage.
                if watch.points and (watch.likely or stage % 2 == 0):
                    aged.append(watch)
        while now - self._oldest >= AGES[-1] or self._count > _MOST_WATCHES:
            for watch in cohorts.pop(self._oldest, ()):
                self._count -= 1
                watch.stage, watch.open = STAGES, False
                aged.append(watch)
            self._oldest += 1
        return aged
