"""Which resume points are alike."""

from unified_cache.core.history import Record
from unified_cache.core.node import Kind
from unified_cache.core.policies.adaptive.hazards import FIT_EVERY, TRAIT_VALUES, Hazards
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.visit import Visit

# The roles of a turn's ends, each with its prior. Which of them the next turn resumes from depends
# on whether clients send the output back.
LONE_PROMPT_END, FOLLOWED_PROMPT_END, OUTPUT_END = range(3)
_TURN_END_PRIORS = 0.05, 0.02, 0.05
# The roles of all other points.
CHUNK_END, FORK, USED_ONCE, USED_TWICE, USED_OFTEN = range(5)
_OTHER_PRIORS = 0.002, 0.03, 0.01, 0.05, 0.2


class Groups:
    def __init__(self) -> None:
        self._turn_ends = Hazards(_TURN_END_PRIORS, traits=4)
        self._others = Hazards(_OTHER_PRIORS, traits=0)

    def learn(self, now: int) -> None:
        if now % FIT_EVERY == 0:
            self._turn_ends.fit()
        elif now % FIT_EVERY == FIT_EVERY // 2:
            self._others.fit()

    def turn_end(self, role: int, visit: Visit) -> Watch:
        group = role
        for trait in (
            visit.turn,
            _magnitude((visit.length - visit.seen) // 256),  # what was new in the prompt
            _magnitude(visit.length // 2048),
            _magnitude(visit.output // 128),
        ):
            group = group * TRAIT_VALUES + min(trait, TRAIT_VALUES - 1)
        return Watch(self._turn_ends, group)

    def other(self, role: int) -> Watch:
        return Watch(self._others, role)

    def of(self, record: Record, visit: Visit) -> Watch:
        if record.reuses:
            return self.other(min(FORK + record.reuses, USED_OFTEN))
        if record.kind == Kind.PROMPT_END:
            return self.turn_end(LONE_PROMPT_END, visit)
        if record.kind == Kind.OUTPUT_END:
            return self.turn_end(OUTPUT_END, visit)
        return self.other(FORK if record.kind == Kind.FORK else CHUNK_END)


def _magnitude(count: int) -> int:
    """0 for 0, and one more for each power of 4."""
    return (count.bit_length() + 1) // 2
