"""The `retain` hint: keeps a conversation's resume points for a time that its client names."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from unified_cache.core.eviction.leases import Leases
from unified_cache.core.eviction.queue import Protection
from unified_cache.core.eviction.tenants import RankedHoldings, Ranking, TenantOf
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.key import TOKEN_BYTES, Key
from unified_cache.core.tree.node import Kind, Node, previous_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier, TierObserver
from unified_cache.core.tree.tree import TreeObserver

# A client that sends one prompt over and over must not add a hold each time.
MOST_HOLDS_PER_POINT = 8

Points = dict[Node, Sequence[int]]
"""Of one path, each with the positions at which its windows begin."""


@dataclass(slots=True, eq=False)
class Hold:
    """One request's `retain`. Times are in milliseconds, by the clock that the ranks agree on."""

    number: int
    tenant: str
    lifetime: int
    earliest_end: int
    """When it would end if its request took no time."""
    end: int | None = None
    is_granted: bool = False
    """Whether it was there when its request ended."""
    continuations: int = 0
    reply_at: int = 0
    reply: bytes = b""
    """The first tokens of the output, by which the next turn shows that it is the same client's."""


class _Charge(NamedTuple):
    points: tuple[Node, ...]
    snapshots: list[tuple[int, int]]
    """Pools, each with a number of slots."""


class Held(TreeObserver):
    """A hold that does not fit keeps its points, unprotected: another tier may take them."""

    def __init__(self, tier: Tier, limits: Sequence[float], tenant_of: TenantOf) -> None:
        """`limits` has the slots of each pool, or the bytes of a memory that they share."""
        self.points: dict[Hold, Points] = {}
        self.holds: dict[Node, list[Hold]] = {}
        self.protected: dict[Hold, _Charge] = {}
        self.holdings = RankedHoldings(tenant_of, len(tier.components), tier.shape.slot_bytes)
        self.limits = limits
        self.tokens = 0
        """The KV that leads to protected points."""
        self.displaced: dict[Hold, None] = {}
        """Those that were granted and then had to give way. They are first to get room back."""
        self._tier = tier
        # Counted as locks are, so that KV which many holds share is charged once.
        self._paths: dict[Node, int] = {}
        self._by_end: dict[str, list[tuple[int, int, Hold]]] = {}
        self._superseded: dict[Hold, None] = {}
        tier.tree.observers.append(self)

    def add(self, hold: Hold, point: Node, window_starts: Sequence[int]) -> list[Hold]:
        """Return the holds that have lost their last point here to it."""
        holds, emptied = self.holds.get(point, ()), []
        if hold not in holds:
            if len(holds) == MOST_HOLDS_PER_POINT:
                first_to_end = min(holds, key=lambda other: other.earliest_end)
                if self.take(first_to_end, point):
                    emptied.append(first_to_end)
            self.holds.setdefault(point, []).append(hold)
            self.points.setdefault(hold, {})[point] = window_starts
        if self._fits_alone(self.points[hold]):
            self._protect(hold)
            self._fit()
        else:
            self._unprotect(hold)
        return emptied

    def take(self, hold: Hold, point: Node) -> bool:
        """Take one point from a hold. Return whether it was the last."""
        self.holds[point].remove(hold)
        if not self.holds[point]:
            del self.holds[point]
        del self.points[hold][point]
        if self.points[hold]:
            if hold in self.protected:
                self._protect(hold)
            return False
        del self.points[hold]
        self.displaced.pop(hold, None)
        self._unprotect(hold)
        return True

    def remove(self, hold: Hold) -> None:
        self._unprotect(hold)
        for point in list(self.points.get(hold, ())):
            self.take(hold, point)

    def refill(self) -> None:
        """Call when holds have ended."""
        while self.displaced:
            self._protect(hold := next(reversed(self.displaced)))
            if self._overfull() is not None:
                self._unprotect(hold)
                self.displaced[hold] = None
                return

    def continued(self, hold: Hold) -> None:
        """After one use it was probably a conversation's turn. After more it is a shared prefix."""
        self._superseded.pop(hold, None)
        if hold.continuations == 1 and hold in self.protected:
            self._superseded[hold] = None

    def split(self, upper: Node, lower: Node) -> None:
        if lower in self._paths:
            self._paths[upper] = 1

    def merging(self, upper: Node, lower: Node) -> None:
        self._paths.pop(upper, None)

    def _fit(self) -> None:
        """Whoever has the most gives way, and first with what it wants for longest."""
        while (ranking := self._overfull()) is not None:
            if self._superseded:
                self._unprotect(next(iter(self._superseded)))
            else:
                (tenant,) = ranking.above(0, 1)
                self._unprotect(hold := self._by_end[tenant][-1][-1])
                if hold.is_granted:
                    self.displaced[hold] = None

    def _overfull(self) -> Ranking | None:
        rankings = zip(self.holdings.rankings, self.limits, strict=True)
        return next((ranking for ranking, limit in rankings if ranking.total > limit), None)

    def _fits_alone(self, points: Points) -> bool:
        sizes = [(FULL, max(point.end for point in points)), *self._snapshots(points)]
        if len(self.limits) > 1:
            return all(slots <= self.limits[pool] for pool, slots in sizes)
        return sum(slots * self.holdings.weights[pool] for pool, slots in sizes) <= self.limits[0]

    def _protect(self, hold: Hold) -> None:
        """With the points that it has now."""
        points, before = self.points[hold], self.protected.get(hold)
        self.protected[hold] = charge = _Charge(tuple(points), self._snapshots(points))
        self._charge(charge, 1)
        self.displaced.pop(hold, None)
        if before is not None:
            self._charge(before, -1)
        else:
            insort(self._by_end.setdefault(hold.tenant, []), (hold.earliest_end, hold.number, hold))
            self.continued(hold)

    def _unprotect(self, hold: Hold) -> None:
        if (charge := self.protected.pop(hold, None)) is None:
            return
        self._charge(charge, -1)
        self._superseded.pop(hold, None)
        queue = self._by_end[hold.tenant]
        del queue[bisect_left(queue, (hold.earliest_end, hold.number))]
        if not queue:
            del self._by_end[hold.tenant]

    def _snapshots(self, points: Points) -> list[tuple[int, int]]:
        sizes = [(STATE, len(points))] if self._tier.shape.has_state else []
        ordered = sorted(points, key=lambda point: point.end)
        for number in range(len(self._tier.windows)):
            size = covered = 0
            for point in ordered:
                size += point.end - max(points[point][number], covered)
                covered = point.end
            sizes.append((WINDOW + number, size))
        return sizes

    def _charge(self, charge: _Charge, sign: int) -> None:
        tier, tokens = self._tier, 0
        for point in charge.points:
            tokens += self._count_path(point, sign)
            is_protected = any(hold in self.protected for hold in self.holds.get(point, ()))
            tier.protections.put(point, Protection.RETAINED, is_protected)
            if not is_protected:
                tier.reorder(point)
        self.tokens += sign * tokens
        for pool, slots in (FULL, tokens), *charge.snapshots:
            self.holdings.add(pool, charge.points[0], sign * slots)

    def _count_path(self, node: Node, sign: int) -> int:
        """Return how many tokens have got their first hold, or lost their last."""
        end = node.end
        while node.end:
            before = self._paths.pop(node, 0)
            if before + sign:
                self._paths[node] = before + sign
                if before:
                    break
            node = node.parent
        return end - node.end


# A shorter reply could be guessed.
_SHORTEST_REPLY, LONGEST_REPLY = 3, 8
# A chat template may rewrite about this much of the last turn's prompt.
_REWRITTEN_TOKENS = 32


class Retention(TierObserver):
    """It reads no clock. `outcomes` gets a count of the holds that end early, unused."""

    def __init__(
        self, limits: Mapping[Tier, Sequence[float]], tenant_of: TenantOf, outcomes: Counter[str]
    ) -> None:
        """The device comes first. Build it after the host tier, which saves what that drops."""
        self.held = {tier: Held(tier, limit, tenant_of) for tier, limit in limits.items()}
        self.now = 0
        self._has_evicted = False
        self._device = next(iter(limits))
        self._outcomes = outcomes
        self._numbers = count()
        self._by_end: list[tuple[int, int, Hold]] = []
        self._leases: Leases[Hold] = Leases()
        for tier in limits:
            tier.observe(self)
            tier.on_drop.append(partial(self._dropping, tier))

    def needs_time(self) -> bool:
        """Whether anything depends on which holds have ended since `now`."""
        return any(h.displaced or (h.points and self._has_evicted) for h in self.held.values())

    def is_held(self, node: Node) -> bool:
        return any(node in held.holds for held in self.held.values())

    def advance(self, now: int) -> None:
        self.now, self._has_evicted = now, False
        while self._by_end and self._by_end[0][0] <= now:
            self.end(self._by_end[0][-1])
        for held in self.held.values():
            held.refill()

    def open(self, tenant: str, lifetime: int) -> Hold:
        return Hold(next(self._numbers), tenant, lifetime, self.now + lifetime)

    def keep(self, hold: Hold, point: Node, twin: Node | None) -> None:
        """A point of the device, and its copy on the host if it has one."""
        for tier, node in zip(self.held, (point, twin), strict=False):
            if node is not None:
                self._add(hold, tier, node, self._device, point)

    def grant(self, hold: Hold, reply_at: int, reply: bytes, is_later_turn: bool) -> bool:
        """Its request has ended. Return whether anything is being kept for it."""
        if self._has_points(hold):
            self._leases.renew(hold, is_later_turn)
        if len(reply) >= _SHORTEST_REPLY * TOKEN_BYTES:
            hold.reply_at, hold.reply = reply_at, reply
        has_host = len(self.held) > 1
        hold.is_granted = (
            self._has_points(hold) if has_host else hold in self.held[self._device].protected
        )
        return hold.is_granted

    def start_lifetime(self, hold: Hold, start: int) -> None:
        if self._has_points(hold):
            hold.end = start + hold.lifetime
            insort(self._by_end, (hold.end, hold.number, hold))

    def resumed(self, point: Node, key: Key) -> Hold | None:
        """A request resumes there. Return the hold of the turn that it answers, if it can tell."""
        if not (holds := self._holds_at(point)):
            return None
        answered = next((hold for hold in holds if _has_reply(key, hold)), None)
        continued = answered or holds[-1]
        continued.continuations += 1
        self._leases.renew(continued, True)
        for held in self.held.values():
            held.continued(continued)
        return answered

    def charge(self, attempt: Attempt) -> None:
        """A request has been admitted. End the holds that have cost others too much, unused."""
        tier = max(self.held, key=lambda tier: tier.tree.size)  # a miss is one of the largest
        held = self.held[tier]
        for hold in self._leases.charge(attempt, tier.tree, held.tokens, len(held.protected)):
            self._outcomes["lapsed"] += hold.is_granted and not hold.continuations
            self.end(hold)

    def end(self, hold: Hold) -> None:
        self._leases.end(hold)
        for held in self.held.values():
            held.remove(hold)
        if hold.end is not None:
            del self._by_end[bisect_left(self._by_end, (hold.end, hold.number))]
            hold.end = None

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        for source, held in self.held.items():
            for hold in tuple(held.holds.get(original, ())):
                self._add(hold, tier, copy, source, original)

    def _holds_at(self, point: Node) -> Sequence[Hold]:
        """A turn also goes on from a fork within the last output, or just before that began."""
        holds, near = self.held[self._device].holds, [point]
        if point.kind == Kind.FORK and point not in holds:
            reach = point.end + _REWRITTEN_TOKENS + self._device.shape.page
            only_child = point.children.values() if len(point.children) == 1 else ()
            near = [*(child for child in only_child if child.end <= reach), previous_point(point)]
        return next((holds[node] for node in near if node in holds), ())

    def _add(self, hold: Hold, tier: Tier, point: Node, source: Tier, original: Node) -> None:
        """A copy has yet to claim its windows, so they are read from its original."""
        claimed = [window.claimed_from.get(original, point.end) for window in source.windows]
        starts = claimed or [point.end] * len(tier.windows)
        for displaced in self.held[tier].add(hold, point, starts):
            if not self._has_points(displaced):
                self.end(displaced)

    def _dropping(self, tier: Tier, point: Node, _: int | None) -> None:
        self._has_evicted = True
        held = self.held[tier]
        for hold in tuple(held.holds.get(point, ())):
            if held.take(hold, point) and not self._has_points(hold):
                self._outcomes["cut_short"] += hold.is_granted and not hold.continuations
                self.end(hold)

    def _has_points(self, hold: Hold) -> bool:
        return any(hold in held.points for held in self.held.values())


def _has_reply(key: Key, hold: Hold) -> bool:
    """The key lacks the prompt's last token, which may be the reply's."""
    end = min(hold.reply_at + len(hold.reply) // TOKEN_BYTES, key.length)
    is_long_enough = end - hold.reply_at >= _SHORTEST_REPLY - 1
    return is_long_enough and hold.reply.startswith(key.span(hold.reply_at, end))
