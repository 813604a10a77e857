"""Which resume points are alike."""

from unified_cache.core.history import Record
from unified_cache.core.node import Kind
from unified_cache.core.policies.adaptive.hazards import FIT_EVERY, TRAIT_VALUES, Hazards
from unified_cache.core.policies.adaptive.shifts import Shifts
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.visit import Visit

# The roles of a turn's ends, each with its prior. Which of them the next turn resumes from depends
# on whether clients send the output back.
LONE_PROMPT_END, FOLLOWED_PROMPT_END, OUTPUT_END = range(3)
_TURN_END_PRIORS = 0.05, 0.02, 0.05
_TRAITS = 4
_GROUPS_A_ROLE = TRAIT_VALUES**_TRAITS
# The roles of all other points.
CHUNK_END, FORK, USED_ONCE, USED_TWICE, USED_OFTEN = range(5)
_OTHER_PRIORS = 0.002, 0.03, 0.01, 0.05, 0.2


class Groups:
    def __init__(self) -> None:
        self._turn_ends = Hazards(_TURN_END_PRIORS, _TRAITS)
        self._others = Hazards(_OTHER_PRIORS, traits=0)
        self._shifts = Shifts()

    def learn(self, now: int, visit: Visit) -> None:
        if self._shifts.shifted(visit.turn > 0):
            self._turn_ends.forget(now)
            self._others.forget(now)
        elif now % FIT_EVERY == 0:
            self._turn_ends.fit()
        elif now % FIT_EVERY == FIT_EVERY // 2:
            self._others.fit()

    def turn_ends(self, visit: Visit, *roles: int) -> list[Watch]:
        traits = 0
        for trait in (
            visit.turn,
            _magnitude((visit.length - visit.seen) // 256),  # what was new in the prompt
            _magnitude(visit.length // 2048),
            _magnitude(visit.output // 128),
        ):
            traits = traits * TRAIT_VALUES + (trait if trait < TRAIT_VALUES else TRAIT_VALUES - 1)
        return [Watch(self._turn_ends, role * _GROUPS_A_ROLE + traits) for role in roles]

    def other(self, role: int) -> Watch:
        return Watch(self._others, role)

    def of(self, record: Record, visit: Visit) -> Watch:
        if record.reuses:
            return self.other(min(FORK + record.reuses, USED_OFTEN))
        if record.kind == Kind.PROMPT_END:
            return self.turn_ends(visit, LONE_PROMPT_END)[0]
        if record.kind == Kind.OUTPUT_END:
            return self.turn_ends(visit, OUTPUT_END)[0]
        return self.other(FORK if record.kind == Kind.FORK else CHUNK_END)


def _magnitude(count: int) -> int:
    """0 for 0, and one more for each power of 4."""
    return (count.bit_length() + 1) // 2
