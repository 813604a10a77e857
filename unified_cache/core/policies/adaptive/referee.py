"""Keeps `adaptive` from falling behind LRU, by comparing each hit with the one LRU would have had.

Points that were used after the *frontier*, an admission's number, are kept in LRU's order. Older
ones go first, in the learned order. `Shadow` works out LRU's hit, and `Trust` moves the frontier:

- While LRU misses nothing, as on a new server, the frontier covers all that LRU would have.
- While LRU keeps missing and the cache is level or ahead, it covers nothing.
- When LRU stops missing, it goes back to the last miss, so that new traffic displaces the old.
- When the cache falls behind, it goes back with the deficit. Say LRU would have what the last 100
  admissions used. One prompt's worth of tokens behind, the last 50 are in LRU's order; two, all.

Learning goes on throughout, since points that were evicted or skipped are watched too.
"""

from array import array
from collections import deque
from operator import mul

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive.watches import watch_of
from unified_cache.core.tree.node import Kind, Record
from unified_cache.core.tree.slots import FULL, STATE, WINDOW, Untracked
from unified_cache.core.tree.tier import Tier

_SETTLING = 8  # in admissions


class Capacity:
    """How much the cache can take. That depends on what is running, so it is read off the pools
    whenever they are full. Of several window pools, the first stands for all.
    """

    def __init__(self, tiers: list[Tier], host_is_exclusive: bool) -> None:
        self._tiers = tiers
        self._is_exclusive = host_is_exclusive
        self._slot_bytes = tiers[-1].shape.slot_bytes[: WINDOW + 1]
        # For each pool that has ever been short. Shared memory counts as FULL's, in bytes.
        self._limits: dict[int, int] = {}
        self._short: dict[int, None] = {}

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

    def fits(self, slots: list[int]) -> bool:
        if self._slot_bytes:
            slots = [sum(map(mul, self._slot_bytes, slots))]
        for pool, limit in self._limits.items():  # noqa: SIM110 (a generator takes twice as long)
            if slots[pool] > limit:
                return False
        return True

    def evicting(self, tier: Tier, short: int) -> None:
        """Only the last tier counts: what the device drops can still hit on a host."""
        if tier is self._tiers[-1] and (short <= WINDOW or self._slot_bytes):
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


_REACH = 1 << 14  # in admissions
# Following a prefix's earlier users is cut off here, so that no admission takes long.
_LONGEST_WALK = 512


class Share(Untracked):
    """What one request was the last to use."""

    admission: int
    """When it was admitted, and later when it ended."""
    start: int
    end: int
    """The range of its KV."""
    point: int
    """The depth of its latest resume point."""
    heir: int = 0
    """The mark (its admission's time) of a request that has used the KV before `start` since."""
    states: int = 0
    window: int = 0
    running: bool = True


class Shadow:
    """Works out what an LRU cache of the same size would have, without being one.

    Each slot is counted for the last request that used it. LRU then has what the latest requests
    count for, back to the *horizon* at which some pool is full.
    """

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
            if self._capacity.fits(rest) and now - self.horizon < _REACH:
                break
            kv[at] = states[at] = windows[at] = 0
            totals = self._totals = rest
            self.horizon += 1

    def has_snapshots(self, share: Share | None, if_unsure: bool) -> bool:
        """Whether LRU would still have the windows and states that a request left."""
        return share is not None and share.admission + if_unsure > self.horizon

    # What requests do

    def admit(self, attempt: Attempt, follows: int) -> int:
        """The request takes over the KV that it shares with others, the deepest part from the
        one marked `follows`. Return how much of it LRU would have had. Where that is unsure, the
        answer is the nearest to the real hit.
        """
        depth, lru_depth, shares = attempt.seen, 0, self.shares
        for _ in range(_LONGEST_WALK):
            if not depth or (share := shares.get(follows)) is None:
                break
            follows = share.heir
            if share.start > depth:
                continue
            share.heir = attempt.mark
            if (taken := min(depth, share.end) - share.start) > 0:
                if share.running or share.admission > self.horizon:
                    lru_depth = max(lru_depth, share.start + taken)
                elif share.admission == self.horizon:
                    lru_depth = max(lru_depth, min(share.start + taken, attempt.hit))
                self._count(share, FULL, -taken)
                depth, share.start = share.start, share.start + taken
        end = attempt.length - attempt.length % self._page
        shares[attempt.mark] = Share(self._now, 0, end, attempt.hit)
        self._totals[FULL] += end
        self._marks.append(attempt.mark)
        if len(self._marks) > _REACH and (share := shares.pop(self._marks.popleft())).running:
            self.end(share)
        return lru_depth

    def checkpoint(self, share: Share, depth: int) -> None:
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

    def end(self, share: Share) -> None:
        """The request has ended, so LRU would count its slots as used just now."""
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
# At this deficit the order is LRU's. It can grow beyond that, as earlier evictions still cost.
_NO_TRUST = 2
# A gain counts for a little less than a loss, so that a tie goes to LRU.
_GAIN = 0.9
# Part of what LRU misses, between these fractions, is taken off a deficit, so learning is retried.
_SLOWEST_RETRY, _FASTEST_RETRY = 1 / 128, 1 / 5
# LRU has missed a request if it lacked this share of the prompt.
_NOTABLE = 1 / 8
# LRU has stopped missing once a run of its hits is this unlikely.
_SURPRISE = 0.002
_MEMORY = 64  # in admissions


class Trust:
    """How far the policy may depart from LRU's order. Departing can only win what LRU misses, so it
    is allowed only while LRU keeps missing, and as far as the cache has lately kept up with LRU.
    """

    def __init__(self) -> None:
        self.lead = 0.0
        self._order_lead = 0.0
        """The same, but for what was lost with chunks' ends. The order did not decide on those."""
        self._length = self._square = 0.0
        self._miss_rate = 0.0
        self._last_miss = 0
        self._chance_of_lull = 0.0

    def observe(
        self, now: int, length: int, hit: int, lru_hit: int, possible: int, at_chunk_end: bool
    ) -> None:
        """`possible` is the hit of a cache that evicts nothing, and may be `at_chunk_end`."""
        memory = _MEMORY if now > _MEMORY else now - 1
        self._length += (length + 1 - self._length) / memory
        self._square += ((length + 1) * (length + 1) - self._square) / memory
        # Where lengths vary, one long prompt lost is mostly chance. So the unit of the lead is the
        # prompt that the average token is in, which is longer there than the average prompt.
        gain = (hit - lru_hit) * (_GAIN if hit > lru_hit else 1) * self._length / self._square
        unclaimed = (possible - max(hit, lru_hit)) / self._length
        self.lead = self._added(self.lead, gain, unclaimed)
        gain = max(gain, 0) if at_chunk_end else gain
        self._order_lead = self._added(self._order_lead, gain, unclaimed)

        missed = possible - lru_hit > length * _NOTABLE
        if missed:
            self._last_miss, self._chance_of_lull = now, 1
        else:
            self._chance_of_lull *= 1 - self._miss_rate
        self._miss_rate += (missed - self._miss_rate) / memory

    def _added(self, lead: float, gain: float, unclaimed: float) -> float:
        lead += gain
        if lead < 0:
            # The more LRU misses, the more there is to win and the less to lose.
            retry = min(max(self._miss_rate * self._miss_rate / 3, _SLOWEST_RETRY), _FASTEST_RETRY)
            lead += unclaimed * retry
        return min(max(lead, -_MOST_DEFICIT), _MOST_LEAD)

    def frontier(self, now: int, horizon: int) -> int:
        """What was used after this admission must be kept as LRU would keep it."""
        frontier = now
        if self._chance_of_lull < _SURPRISE:
            frontier = self._last_miss
        if self._order_lead < 0:
            frontier = min(frontier, now + int((now - horizon + 1) * self._order_lead / _NO_TRUST))
        return max(frontier, horizon - 1)


class Referee:
    def __init__(self, tiers: list[Tier], host_is_exclusive: bool) -> None:
        device = tiers[0]
        self.is_behind = False
        """Whether LRU would have done better lately."""
        self.capacity = Capacity(tiers, host_is_exclusive)
        self._anywhere = device.shape.resumes_anywhere
        self._shadow = Shadow(device, self.capacity)
        self._trust = Trust()

    def admitted(self, now: int, attempt: Attempt, restored: Record | None) -> int:
        """Call before the request's points get new watches. Return where the frontier should be."""
        shadow, hit = self._shadow, attempt.hit
        shadow.tick()
        # The prompt may continue from a place that never became a point, and so has no watch.
        origin = attempt.origin if watch_of(attempt.origin) is not None else restored
        watch = watch_of(origin)
        owner = None if watch is None else shadow.shares.get(watch.mark)
        follows = attempt.follows
        if watch is not None and origin is not None and origin.depth >= attempt.seen:
            follows = watch.mark
        last = shadow.shares.get(follows)
        lru_depth = shadow.admit(attempt, follows)

        if self._anywhere:
            # What a running request has passed may not have been computed yet.
            possible = hit if last is not None and last.running else attempt.seen
            lru_hit = min(lru_depth, possible)
        elif origin is None:
            possible = lru_hit = hit
        else:
            possible = origin.depth
            # A point that was evicted in LRU's order is gone from LRU too, whatever the estimate.
            may_have = hit == possible or (watch is not None and watch.is_forgone)
            lru_has = may_have and shadow.has_snapshots(owner, hit == possible)
            lru_hit = possible if lru_has else min(lru_depth, hit)
            shadow.restore(shadow.shares[attempt.mark], origin.depth, owner)
        if possible > attempt.limit:  # the request forbids that hit
            possible = lru_hit = hit
        at_chunk_end = not self._anywhere and origin is not None and origin.kind == Kind.CHUNK_END
        self._trust.observe(now, attempt.length, hit, lru_hit, possible, at_chunk_end)
        self.is_behind = self._trust.lead < 0
        return self._trust.frontier(now, shadow.horizon)

    def checkpointed(self, attempt: Attempt, record: Record) -> None:
        """LRU would cache the point, whether or not this cache does."""
        share = self._shadow.shares.get(attempt.mark)
        if share is not None and record is not attempt.origin:
            self._shadow.checkpoint(share, record.depth)

    def ended(self, attempt: Attempt) -> None:
        share = self._shadow.shares.get(attempt.mark)
        if share is not None and share.running:
            self._shadow.end(share)
