"""Works out what an LRU cache of the same size would hold, without being one.

Each slot is counted for the last request that used it. LRU then holds what the latest requests
count for, back to the *horizon* at which some pool is full.
"""

from array import array
from collections import deque

from unified_cache.core.attempt import Attempt
from unified_cache.core.policies.adaptive.capacity import Capacity
from unified_cache.core.policies.adaptive.watches import Watch
from unified_cache.core.slots import FULL, STATE, WINDOW
from unified_cache.core.tier import Tier
from unified_cache.core.untracked import Untracked

_REACH = 1 << 14  # in admissions
# A walk shortens the way for the next, so a long one is rare. It must still not stall.
_LONGEST_WALK = 512


class Share(Untracked):
    """What one request was the last to use."""

    admission: int
    """When it was admitted, and later when it ended."""
    start: int
    end: int
    """Of its KV."""
    point: int
    """The depth of its latest one."""
    heir: int = 0
    """The mark of a request that has used the KV before `start` since."""
    states: int = 0
    window: int = 0
    running: bool = True
    watch: Watch | None = None
    """Of its prompt's end."""


class Shadow:
    def __init__(self, device: Tier, capacity: Capacity) -> None:
        self.horizon = 1
        """The earliest admission of which LRU would hold anything. It may hold only a part."""
        self.shares: dict[int, Share] = {}
        """By the marks of their requests."""
        self._now = 1
        self._marks: deque[int] = deque()
        shape = device.shape
        self._page = shape.page
        self._states = int(shape.has_state)
        self._window = device.windows[0].length if shape.windows and shape.needs_windows else 0
        self._slots = [array("q", bytes(8 * _REACH)) for _ in range(3)]
        self._totals = [0, 0, 0]
        self._capacity = capacity

    def tick(self) -> None:
        """Once for each admission."""
        now = self._now = self._now + 1
        self._capacity.measure()
        totals, (kv, states, windows) = self._totals, self._slots
        while self.horizon < now:
            at = self.horizon % _REACH
            rest = [totals[FULL] - kv[at], totals[STATE] - states[at], totals[WINDOW] - windows[at]]
            if self._capacity.holds(rest) and now - self.horizon < _REACH:
                break
            kv[at] = states[at] = windows[at] = 0
            totals = self._totals = rest
            self.horizon += 1

    def holds(self, share: Share | None, if_unsure: bool) -> bool:
        """Whether LRU would hold a request's snapshots."""
        return share is not None and share.admission + if_unsure > self.horizon

    # What requests do

    def admit(self, attempt: Attempt, follows: int) -> int:
        """The request takes over the KV that it shares with others, the deepest part from the
        one marked `follows`. Return how much of it LRU would have had. Where that is unsure, the
        answer is the nearest to the real hit.
        """
        depth, held, shares = attempt.seen, 0, self.shares
        for _ in range(_LONGEST_WALK):
            if not depth or (share := shares.get(follows)) is None:
                break
            follows = share.heir
            if share.start > depth:
                continue
            share.heir = attempt.mark
            if (taken := min(depth, share.end) - share.start) > 0:
                if share.running or share.admission > self.horizon:
                    held = max(held, share.start + taken)
                elif share.admission == self.horizon:
                    held = max(held, min(share.start + taken, attempt.hit))
                self._count(share, FULL, -taken)
                depth, share.start = share.start, share.start + taken
        end = attempt.length - attempt.length % self._page
        shares[attempt.mark] = Share(self._now, 0, end, attempt.hit)
        self._totals[FULL] += end
        self._marks.append(attempt.mark)
        if len(self._marks) > _REACH and (share := shares.pop(self._marks.popleft())).running:
            self.release(share)
        return held

    def store(self, share: Share, depth: int) -> None:
        """The request leaves a point."""
        if depth > share.end:
            self._count(share, FULL, depth - share.end)
            share.end = depth
        if depth > share.point and (self._states or self._window):
            self._add_snapshot(share, self._states, min(depth - share.point, self._window))
            share.point = depth

    def restore(self, share: Share, depth: int, owner: Share | None) -> None:
        """The request resumes from a point that `owner` was the last to use."""
        window = min(depth, self._window)
        self._add_snapshot(share, self._states, window)
        if owner is not None:
            self._add_snapshot(owner, -min(self._states, owner.states), -min(window, owner.window))

    def release(self, share: Share) -> None:
        """Its slots count from now on."""
        states, window = share.states, share.window
        self._add_snapshot(share, -states, -window)
        share.admission, share.running = self._now, False
        self._slots[FULL][self._now % _REACH] += share.end - share.start
        self._add_snapshot(share, states, window)

    def _add_snapshot(self, share: Share, states: int, window: int) -> None:
        if states:
            share.states += states
            self._count(share, STATE, states)
        if window:
            share.window += window
            self._count(share, WINDOW, window)

    def _count(self, share: Share, pool: int, slots: int) -> None:
        if pool == FULL and share.running:  # it is locked
            self._totals[pool] += slots
        elif share.admission >= self.horizon:
            self._slots[pool][share.admission % _REACH] += slots
            self._totals[pool] += slots
