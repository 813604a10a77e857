"""Tells from recent prompts whether the cache is thrashing, and how much of it may be pinned.

A cache thrashes when much of the prefill only repeats what was evicted. Running requests must then
leave room for the conversations that are between two turns. The more of the prefill is repeated,
the more room they must leave: for a share `r`, they may pin 1 / (1 + 2 * r) of the memory.

For example, 60% may be pinned when a third of the prefill is repeated, and 36% when nine tenths is.
"""

from unified_cache.core.history.attempt import Attempt
from unified_cache.engine.request import RequestNotes

# Admission can save no more than the repeated work. Below this much for each new token, it would
# hardly pay for the smaller batch.
_LEAST_LOST = 1 / 2
# Evidence fades by a factor of e while prompts of this many times the memory pass.
_MEMORIES = 2
# Paused tokens to keep for each running one, if all prefill is repeated. More would raise the
# throughput a little further, and the longest wait by much.
_PAUSED = 2
# While fewer cold tokens wait than this share of the memory, the server nearly keeps up. Less room
# is then kept, in proportion.
_LONG_LINE = 1 / 16


class Thrashing:
    def __init__(self, room: int) -> None:
        """`room` is how many tokens the tiers can hold together."""
        self.is_on = False
        self._room = room
        self._requests = self._new = self._lost = 0.0

    def count(self, notes: RequestNotes, attempt: Attempt) -> None:
        """A request that was counted in the queue only corrects its loss."""
        if notes.counted_loss is None:
            kept = 1 / (1 + attempt.length / (_MEMORIES * self._room))
            self._requests = self._requests * kept + 1
            self._new = self._new * kept + attempt.length - attempt.seen
            self._lost *= kept
        self._lost = max(self._lost + attempt.lost_to_eviction - (notes.counted_loss or 0), 0)
        notes.counted_loss = attempt.lost_to_eviction
        self.is_on = self._lost > _LEAST_LOST * self._new

    def is_cold(self, prompt: int, hit: int) -> bool:
        """Whether most of a prompt must be computed, and that is more than a usual new text."""
        missing = prompt - hit
        return missing > hit and missing * self._requests > self._new

    def most_pinned(self, waiting: int) -> float:
        """In tokens, while cold prompts of so many are waiting."""
        overload = min(waiting / (_LONG_LINE * self._room), 1)
        return self._room / (1 + _PAUSED * overload * self._lost / (self._lost + self._new))
