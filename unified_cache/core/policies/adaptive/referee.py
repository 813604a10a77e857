"""Compares each hit with the one that LRU would have had."""

from unified_cache.core.attempt import Attempt
from unified_cache.core.policies.adaptive.capacity import Capacity
from unified_cache.core.policies.adaptive.shadow import Shadow, Share
from unified_cache.core.policies.adaptive.trust import Trust
from unified_cache.core.policies.adaptive.watches import watch_of
from unified_cache.core.record import Record
from unified_cache.core.tier import Tier


class Referee:
    def __init__(self, device: Tier) -> None:
        self.is_behind = False
        """Whether LRU would have done better lately."""
        self.capacity = Capacity(device)
        self._anywhere = device.shape.resumes_anywhere
        self._shadow = Shadow(device, self.capacity)
        self._trust = Trust()

    def admitted(self, now: int, attempt: Attempt, restored: Record | None) -> int:
        """Call before the request's points get new watches. Return where the frontier should be."""
        shadow, hit = self._shadow, attempt.hit
        shadow.tick()
        # An end of a margin at which no state was taken has no watch.
        origin = attempt.origin if watch_of(attempt.origin) is not None else restored
        watch = watch_of(origin)
        owner = None if watch is None else shadow.shares.get(watch.mark)
        follows = attempt.follows
        if watch is not None and origin is not None and origin.depth >= attempt.seen:
            follows = watch.mark
        last = shadow.shares.get(follows)
        if self._anywhere and last is not None:
            self._credit_fork(attempt, last)
        held = shadow.admit(attempt, follows)

        if self._anywhere:
            # What a running request has passed may not have been computed yet.
            possible = hit if last is not None and last.running else attempt.seen
            lru_hit = min(held, possible)
        elif origin is None:
            possible = lru_hit = hit
        else:
            possible = origin.depth
            # What went in LRU's order is gone from LRU too, whatever the shadow estimates.
            may_hold = hit == possible or (watch is not None and watch.is_forgone)
            holds = may_hold and shadow.holds(owner, hit == possible)
            lru_hit = possible if holds else min(held, hit)
            shadow.restore(shadow.shares[attempt.mark], origin.depth, owner)
        if possible > attempt.limit:  # the request forbids that hit
            possible = lru_hit = hit
        self._trust.observe(now, attempt.length, hit, lru_hit, possible)
        self.is_behind = self._trust.lead < 0
        return self._trust.frontier(now, shadow.horizon)

    @staticmethod
    def _credit_fork(attempt: Attempt, last: Share) -> None:
        """Plain KV also serves a request that leaves it before the point at its end."""
        start = max(last.start, attempt.origin.depth if attempt.origin else 0)
        if last.watch is not None and start < attempt.seen < last.end:
            last.watch.credit((attempt.seen - start) / (last.end - last.start))

    def stored(self, attempt: Attempt, record: Record) -> None:
        """LRU would store the point, whether or not this cache does."""
        share = self._shadow.shares.get(attempt.mark)
        if share is not None and record is not attempt.origin:
            self._shadow.store(share, record.depth)

    def released(self, attempt: Attempt) -> None:
        share = self._shadow.shares.get(attempt.mark)
        if share is not None and share.running:
            share.watch = watch_of(attempt.prompt_end)
            self._shadow.release(share)
