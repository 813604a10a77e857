"""Compares each hit with the one that LRU would have had."""

from array import array
from collections import deque
from operator import mul

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive.watches import Watch, watch_of
from unified_cache.core.tree.node import Node, Record
from unified_cache.core.tree.slots import FULL, STATE, WINDOW, Untracked
from unified_cache.core.tree.tier import Tier

_SETTLING = 8  # in admissions


class Capacity:
    """Of several window pools, the first stands for all."""

    def __init__(self, device: Tier) -> None:
        self._tiers = [device]
        self._slot_bytes = device.shape.slot_bytes[: WINDOW + 1]
        self._is_exclusive = False
        # For each pool that has ever been short. Shared memory counts as FULL's, in bytes.
        self._limits: dict[int, int] = {}
        self._short: dict[int, None] = {}
        device.on_drop.append(self._dropping)

    def attach_host(self, host: Tier, is_exclusive: bool) -> None:
        """A hit on the host is a hit, so what the device drops is no longer lost."""
        self._tiers[0].on_drop.remove(self._dropping)
        host.on_drop.append(self._dropping)
        self._tiers.append(host)
        self._slot_bytes, self._is_exclusive = (), is_exclusive

    def measure(self) -> None:
        """Once for each admission. A full pool's contents swing by a request or two, and the
        limit follows their peaks.
        """
        for pool, limit in self._limits.items():
            size = self._size(pool)
            if size > limit:
                self._limits[pool] = size
            elif pool in self._short:
                self._limits[pool] = limit - (limit - size) // _SETTLING
        self._short.clear()

    def holds(self, slots: list[int]) -> bool:
        if self._slot_bytes:
            slots = [sum(map(mul, self._slot_bytes, slots))]
        for pool, limit in self._limits.items():  # noqa: SIM110 (a generator takes twice as long)
            if slots[pool] > limit:
                return False
        return True

    def _dropping(self, _: Node, short: int | None) -> None:
        if short is not None and (short <= WINDOW or self._slot_bytes):
            pool = FULL if self._slot_bytes else short
            self._short[pool] = None
            if pool not in self._limits:
                self._limits[pool] = self._size(pool)

    def _size(self, pool: int) -> int:
        if self._slot_bytes:
            sizes = [part.size for part in self._tiers[0].components]
            return sum(map(mul, self._slot_bytes, sizes))
        sizes = [tier.components[pool].size for tier in self._tiers]
        if not self._is_exclusive:
            return max(sizes)
        return sum(sizes) - (self._tiers[1].tree.borrowed if pool == FULL else 0)


# Works out what an LRU cache of the same size would hold, without being one.
#
# Each slot is counted for the last request that used it. LRU then holds what the latest requests
# count for, back to the *horizon* at which some pool is full.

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
