"""How far the policy may depart from recency."""

# The lead over LRU is counted in prompts of the usual length. Only this much of it is remembered.
_MOST_LEAD, _MOST_DEFICIT = 16, 8
# At this deficit the order is LRU's. Losses from before go on arriving, and must be paid off too.
_NO_TRUST = 2
# A gain counts for a little less than a loss, so that a tie goes to LRU.
_GAIN = 0.9
# What LRU misses pays a deficit off, at a rate within these, so that the model gets another try.
_SLOWEST_RETRY, _FASTEST_RETRY = 1 / 128, 1 / 5
# LRU has missed a request if it lacked this share of the prompt.
_NOTABLE = 1 / 8
# A run of requests that LRU does not miss ends the trust if it is this unlikely, or this long.
_SURPRISE = 0.002
_LONGEST_LULL = 64
_MEMORY = 64  # in admissions


class Trust:
    """Departing from recency can only win what LRU misses. So it is allowed only while LRU keeps
    missing, and only as far as the cache has lately kept up with LRU.
    """

    def __init__(self) -> None:
        self.lead = 0.0
        self._length = 0.0
        self._miss_rate = 0.0
        self._last_miss = 0
        self._chance_of_lull = 0.0

    def observe(self, now: int, length: int, hit: int, lru_hit: int, possible: int) -> None:
        """`possible` is the hit of a cache that evicts nothing."""
        memory = _MEMORY if now > _MEMORY else now - 1
        self._length += (length + 1 - self._length) / memory
        lead = self.lead + (hit - lru_hit) * (_GAIN if hit > lru_hit else 1) / self._length
        if lead < 0:
            # The more LRU misses, the more there is to win and the less to lose.
            retry = min(max(self._miss_rate * self._miss_rate / 3, _SLOWEST_RETRY), _FASTEST_RETRY)
            lead += (possible - max(hit, lru_hit)) / self._length * retry
        self.lead = min(max(lead, -_MOST_DEFICIT), _MOST_LEAD)

        missed = possible - lru_hit > length * _NOTABLE
        if missed:
            self._last_miss, self._chance_of_lull = now, 1
        else:
            self._chance_of_lull *= 1 - self._miss_rate
        self._miss_rate += (missed - self._miss_rate) / memory

    def frontier(self, now: int, horizon: int) -> int:
        """What was used after this admission must be kept as LRU would keep it."""
        frontier = now
        if self._chance_of_lull < _SURPRISE or now - self._last_miss >= _LONGEST_LULL:
            frontier = self._last_miss
        if self.lead < 0:
            frontier = min(frontier, now + int((now - horizon + 1) * self.lead / _NO_TRUST))
        return max(frontier, horizon - 1)
