"""Sorts resume points into groups that are used alike, and learns a model for each.

A point's *role* is what it is: a turn's prompt or output end, a chunk's end, a fork, or one that
has been used once, twice or more. The ends of turns are also told apart by four *traits*: the
turn's number, and the lengths of the prompt, of its new part and of the output. That is how the
policy learns, among other things, whether clients send outputs back.

All evidence is dropped when the traffic shifts. Older points then go by role and age alone.
"""

from bisect import bisect

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive.hazards import FIT_EVERY, Hazards
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.tree.node import Kind, Record

_RECENT = 96
_SETTLED = 1024
# Chance alone moves a share of 96 requests by about 0.05.
_SHIFT = 0.35


class Shifts:
    """Notices that the traffic has become another kind, by a jump in the share of requests that
    continue a conversation.
    """

    def __init__(self) -> None:
        self._usual = 0.0
        self._evidence = 0
        self._requests = self._follow_ups = 0

    def shifted(self, follows_up: bool) -> bool:
        """Call once for each admission."""
        self._requests += 1
        self._follow_ups += follows_up
        if self._requests < _RECENT:
            return False
        recent = self._follow_ups / _RECENT
        self._requests = self._follow_ups = 0
        # The first requests of any traffic continue nothing, so the share needs time to settle.
        if self._evidence >= 3 * _RECENT and abs(recent - self._usual) > _SHIFT:
            self._evidence = 0
            return True
        self._evidence = min(self._evidence + _RECENT, _SETTLED)
        self._usual += (recent - self._usual) * _RECENT / self._evidence
        return False


# The roles of a turn's ends, each with its prior. Which of them the next turn resumes from depends
# on whether clients send the output back.
LONE_PROMPT_END, FOLLOWED_PROMPT_END, OUTPUT_END = range(3)
_TURN_END_PRIORS = 0.05, 0.02, 0.05
# Where each trait's values begin, after the first. An output of 0 tokens has yet to end.
_TURNS = 1, 2, 3
_NEW_TOKENS = 128, 512, 2048, 8192
_PROMPT_TOKENS = 1024, 2048, 4096, 8192, 32768, 131072
_OUTPUT_TOKENS = 1, 16, 32, 64, 128, 256, 512, 1024
_TRAITS = [len(starts) + 1 for starts in (_TURNS, _NEW_TOKENS, _PROMPT_TOKENS, _OUTPUT_TOKENS)]
# The roles of all other points.
CHUNK_END, FORK, USED_ONCE, USED_TWICE, USED_OFTEN = range(5)
_OTHER_PRIORS = 0.002, 0.03, 0.01, 0.05, 0.2
# After a start, both models are fitted out of turn at these admissions. The first follow-up turns
# tell the most, so if they come later than that, these ones get a fit too.
_FIRST_FITS, _FIRST_FOLLOW_UPS = (8, 16, 24, 48), (2, 4, 8)


class Groups:
    def __init__(self) -> None:
        self._turn_ends = Hazards(_TURN_END_PRIORS, _TRAITS)
        self._others = Hazards(_OTHER_PRIORS)
        self._shifts = Shifts()
        self._follow_ups = 0

    def learn(self, now: int, attempt: Attempt) -> None:
        follows_up, age = attempt.turn > 0, now - self._others.since
        self._follow_ups += follows_up
        is_telling = follows_up and self._follow_ups in _FIRST_FOLLOW_UPS
        if self._shifts.shifted(follows_up):
            self._follow_ups = 0
            self._turn_ends.forget(now)
            self._others.forget(now)
        elif age in _FIRST_FITS or (is_telling and age > _FIRST_FITS[-1]):
            self._turn_ends.fit()
            self._others.fit()
        elif now % FIT_EVERY == 0:
            self._turn_ends.fit()
        elif now % FIT_EVERY == FIT_EVERY // 2:
            self._others.fit()

    def turn_end(self, attempt: Attempt, role: int) -> Watch:
        return Watch(self._turn_ends, self.turn_end_group(attempt, role))

    def turn_end_group(self, attempt: Attempt, role: int) -> int:
        return self._turn_ends.group(
            role,
            bisect(_TURNS, attempt.turn),
            bisect(_NEW_TOKENS, attempt.length - attempt.seen),
            bisect(_PROMPT_TOKENS, attempt.length),
            bisect(_OUTPUT_TOKENS, attempt.generated),
        )

    def other(self, role: int) -> Watch:
        return Watch(self._others, self._others.group(role))

    def of(self, record: Record, attempt: Attempt) -> Watch:
        if record.reuses:
            return self.other(min(FORK + record.reuses, USED_OFTEN))
        if record.kind == Kind.PROMPT_END:
            return self.turn_end(attempt, LONE_PROMPT_END)
        if record.kind == Kind.OUTPUT_END:
            return self.turn_end(attempt, OUTPUT_END)
        return self.other(FORK if record.kind == Kind.FORK else CHUNK_END)
