"""The `retain` hint: protects a conversation's resume points for a time that its client names.

Retained points may take only a share of each pool. When they need more, the tenant that has
retained the most loses the protection of whichever of its retains would last longest. Say the share
is 1,000 tokens, A has retained 400 for a minute and 400 for an hour, and B asks for 300. A's retain
for an hour gives way. Its points stay cached, and are protected again if room returns.

`TierRetains` keeps one tier within its share, and `Retention` follows each retain across the tiers.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from unified_cache.core.eviction.leases import Leases
from unified_cache.core.eviction.queue import Protection
from unified_cache.core.eviction.tenants import RankedTenantSizes, Ranking, TenantOf
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.key import TOKEN_BYTES, Key
from unified_cache.core.tree.node import Kind, Node, previous_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier, TierObserver
from unified_cache.core.tree.tree import TreeObserver

# A client that sends one prompt over and over must not add a retain each time.
MOST_RETAINS_PER_POINT = 8

Points = dict[Node, Sequence[int]]
"""Resume points on one path, each with the positions at which its windows begin."""


@dataclass(slots=True, eq=False)
class Retain:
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


class TierRetains(TreeObserver):
    """A retain that does not fit keeps its points, unprotected: another tier may take them."""

    def __init__(self, tier: Tier, limits: Sequence[float], tenant_of: TenantOf) -> None:
        """`limits` has the slots of each pool, or the bytes of a memory that they share."""
        self.points: dict[Retain, Points] = {}
        self.retains: dict[Node, list[Retain]] = {}
        self.protected: dict[Retain, _Charge] = {}
        self.sizes = RankedTenantSizes(tenant_of, len(tier.components), tier.shape.slot_bytes)
        self.limits = limits
        self.tokens = 0
        """The KV that leads to protected points."""
        self.displaced: dict[Retain, None] = {}
        """Retains that were granted and then had to give way. They get room back first."""
        self._tier = tier
        # Counted as locks are, so that KV which many retains share is charged once.
        self._paths: dict[Node, int] = {}
        self._by_end: dict[str, list[tuple[int, int, Retain]]] = {}
        self._superseded: dict[Retain, None] = {}
        tier.tree.observers.append(self)

    def add(self, retain: Retain, point: Node, window_starts: Sequence[int]) -> list[Retain]:
        """Return the retains that have lost their last point here to it."""
        retains, emptied = self.retains.get(point, ()), []
        if retain not in retains:
            if len(retains) == MOST_RETAINS_PER_POINT:
                first_to_end = min(retains, key=lambda other: other.earliest_end)
                if self.take(first_to_end, point):
                    emptied.append(first_to_end)
            self.retains.setdefault(point, []).append(retain)
            self.points.setdefault(retain, {})[point] = window_starts
        if self._fits_alone(self.points[retain]):
            self._protect(retain)
            self._fit()
        else:
            self._unprotect(retain)
        return emptied

    def take(self, retain: Retain, point: Node) -> bool:
        """Take one point from a retain. Return whether it was the last."""
        self.retains[point].remove(retain)
        if not self.retains[point]:
            del self.retains[point]
        del self.points[retain][point]
        if self.points[retain]:
            if retain in self.protected:
                self._protect(retain)
            return False
        del self.points[retain]
        self.displaced.pop(retain, None)
        self._unprotect(retain)
        return True

    def remove(self, retain: Retain) -> None:
        self._unprotect(retain)
        for point in list(self.points.get(retain, ())):
            self.take(retain, point)

    def refill(self) -> None:
        """Call when retains have ended."""
        while self.displaced:
            self._protect(retain := next(reversed(self.displaced)))
            if self._overfull() is not None:
                self._unprotect(retain)
                self.displaced[retain] = None
                return

    def continued(self, retain: Retain) -> None:
        """A request has resumed from the retain's points. If only one has, that was probably the
        conversation's next turn, which supersedes it. If more have, it guards a shared prefix.
        """
        self._superseded.pop(retain, None)
        if retain.continuations == 1 and retain in self.protected:
            self._superseded[retain] = None

    def split(self, upper: Node, lower: Node) -> None:
        if lower in self._paths:
            self._paths[upper] = 1

    def merging(self, upper: Node, lower: Node) -> None:
        self._paths.pop(upper, None)

    def _fit(self) -> None:
        """Unprotect retains until the rest fit: superseded ones, then the largest tenant's."""
        while (ranking := self._overfull()) is not None:
            if self._superseded:
                self._unprotect(next(iter(self._superseded)))
            else:
                (tenant,) = ranking.above(0, 1)
                self._unprotect(retain := self._by_end[tenant][-1][-1])
                if retain.is_granted:
                    self.displaced[retain] = None

    def _overfull(self) -> Ranking | None:
        rankings = zip(self.sizes.rankings, self.limits, strict=True)
        return next((ranking for ranking, limit in rankings if ranking.total > limit), None)

    def _fits_alone(self, points: Points) -> bool:
        sizes = [(FULL, max(point.end for point in points)), *self._snapshots(points)]
        if len(self.limits) > 1:
            return all(slots <= self.limits[pool] for pool, slots in sizes)
        return sum(slots * self.sizes.weights[pool] for pool, slots in sizes) <= self.limits[0]

    def _protect(self, retain: Retain) -> None:
        """Protect the points that the retain has now, in place of those that it had."""
        points, before = self.points[retain], self.protected.get(retain)
        self.protected[retain] = charge = _Charge(tuple(points), self._snapshots(points))
        self._charge(charge, 1)
        self.displaced.pop(retain, None)
        if before is not None:
            self._charge(before, -1)
        else:
            insort(
                self._by_end.setdefault(retain.tenant, []),
                (retain.earliest_end, retain.number, retain),
            )
            self.continued(retain)

    def _unprotect(self, retain: Retain) -> None:
        if (charge := self.protected.pop(retain, None)) is None:
            return
        self._charge(charge, -1)
        self._superseded.pop(retain, None)
        queue = self._by_end[retain.tenant]
        del queue[bisect_left(queue, (retain.earliest_end, retain.number))]
        if not queue:
            del self._by_end[retain.tenant]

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
            is_protected = any(retain in self.protected for retain in self.retains.get(point, ()))
            tier.protections.put(point, Protection.RETAINED, is_protected)
            if not is_protected:
                tier.reorder(point)
        self.tokens += sign * tokens
        for pool, slots in (FULL, tokens), *charge.snapshots:
            self.sizes.add(pool, charge.points[0], sign * slots)

    def _count_path(self, node: Node, sign: int) -> int:
        """Return how many tokens have got their first retain, or lost their last."""
        end = node.end
        while node.end:
            before = self._paths.pop(node, 0)
            if before + sign:
                self._paths[node] = before + sign
                if before:
                    break
            node = node.parent
        return end - node.end


# Tokens of a reply that identify its conversation. Another client could guess fewer.
_SHORTEST_REPLY, LONGEST_REPLY = 3, 8
# A chat template may rewrite about this much of the last turn's prompt.
_REWRITTEN_TOKENS = 32


class Retention(TierObserver):
    """The caller tells it the time. `outcomes` counts the retains that end early, unused."""

    def __init__(
        self, limits: Mapping[Tier, Sequence[float]], tenant_of: TenantOf, outcomes: Counter[str]
    ) -> None:
        """The device comes first. Each tier's limits are as for `TierRetains`."""
        self.tiers = {tier: TierRetains(tier, limit, tenant_of) for tier, limit in limits.items()}
        self.now = 0
        self._has_evicted = False
        self._device = next(iter(limits))
        self._outcomes = outcomes
        self._numbers = count()
        self._by_end: list[tuple[int, int, Retain]] = []
        self._leases: Leases[Retain] = Leases()
        for tier in limits:
            tier.observe(self)

    def needs_time(self) -> bool:
        """Whether anything depends on which retains have ended since `now`."""
        return any(h.displaced or (h.points and self._has_evicted) for h in self.tiers.values())

    def is_retained(self, node: Node) -> bool:
        return any(node in in_tier.retains for in_tier in self.tiers.values())

    def advance(self, now: int) -> None:
        self.now, self._has_evicted = now, False
        while self._by_end and self._by_end[0][0] <= now:
            self.end(self._by_end[0][-1])
        for in_tier in self.tiers.values():
            in_tier.refill()

    def open(self, tenant: str, lifetime: int) -> Retain:
        return Retain(next(self._numbers), tenant, lifetime, self.now + lifetime)

    def keep(self, retain: Retain, point: Node, twin: Node | None) -> None:
        """A point of the device, and its copy on the host if it has one."""
        for tier, node in zip(self.tiers, (point, twin), strict=False):
            if node is not None:
                self._add(retain, tier, node, self._device, point)

    def grant(self, retain: Retain, reply_at: int, reply: bytes, is_later_turn: bool) -> bool:
        """Its request has ended. Return whether anything is being kept for it."""
        if self._has_points(retain):
            self._leases.renew(retain, is_later_turn)
        if len(reply) >= _SHORTEST_REPLY * TOKEN_BYTES:
            retain.reply_at, retain.reply = reply_at, reply
        has_host = len(self.tiers) > 1
        retain.is_granted = (
            self._has_points(retain) if has_host else retain in self.tiers[self._device].protected
        )
        return retain.is_granted

    def start_lifetime(self, retain: Retain, start: int) -> None:
        if self._has_points(retain):
            retain.end = start + retain.lifetime
            insort(self._by_end, (retain.end, retain.number, retain))

    def resumed(self, point: Node, key: Key) -> Retain | None:
        """A request resumes there. Return the retain of the turn that it answers, if known."""
        if not (retains := self._retains_at(point)):
            return None
        answered = next((retain for retain in retains if _has_reply(key, retain)), None)
        continued = answered or retains[-1]
        continued.continuations += 1
        self._leases.renew(continued, True)
        for in_tier in self.tiers.values():
            in_tier.continued(continued)
        return answered

    def charge(self, attempt: Attempt) -> None:
        """A request has been admitted. End the unused retains that have cost others too much."""
        tier = max(self.tiers, key=lambda tier: tier.tree.size)  # a miss is one of the largest
        in_tier = self.tiers[tier]
        for retain in self._leases.charge(
            attempt, tier.tree, in_tier.tokens, len(in_tier.protected)
        ):
            self._outcomes["lapsed"] += retain.is_granted and not retain.continuations
            self.end(retain)

    def end(self, retain: Retain) -> None:
        self._leases.end(retain)
        for in_tier in self.tiers.values():
            in_tier.remove(retain)
        if retain.end is not None:
            del self._by_end[bisect_left(self._by_end, (retain.end, retain.number))]
            retain.end = None

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        for source, in_tier in self.tiers.items():
            for retain in tuple(in_tier.retains.get(original, ())):
                self._add(retain, tier, copy, source, original)

    def _retains_at(self, point: Node) -> Sequence[Retain]:
        """The retains that a request which resumes at `point` is using. A next turn may resume
        from a fork close to the retained point, if its client has changed the last reply.
        """
        retains, near = self.tiers[self._device].retains, [point]
        if point.kind == Kind.FORK and point not in retains:
            reach = point.end + _REWRITTEN_TOKENS + self._device.shape.page
            only_child = point.children.values() if len(point.children) == 1 else ()
            near = [*(child for child in only_child if child.end <= reach), previous_point(point)]
        return next((retains[node] for node in near if node in retains), ())

    def _add(self, retain: Retain, tier: Tier, point: Node, source: Tier, original: Node) -> None:
        """`point` may be a copy that has yet to claim its windows, so `original` gives them."""
        claimed = [window.claimed_from.get(original, point.end) for window in source.windows]
        starts = claimed or [point.end] * len(tier.windows)
        for displaced in self.tiers[tier].add(retain, point, starts):
            if not self._has_points(displaced):
                self.end(displaced)

    def dropping(self, tier: Tier, point: Node) -> None:
        self._has_evicted = True
        in_tier = self.tiers[tier]
        for retain in tuple(in_tier.retains.get(point, ())):
            if in_tier.take(retain, point) and not self._has_points(retain):
                self._outcomes["cut_short"] += retain.is_granted and not retain.continuations
                self.end(retain)

    def _has_points(self, retain: Retain) -> bool:
        return any(retain in in_tier.points for in_tier in self.tiers.values())


def _has_reply(key: Key, retain: Retain) -> bool:
    """The key lacks the prompt's last token, which may be the reply's."""
    end = min(retain.reply_at + len(retain.reply) // TOKEN_BYTES, key.length)
    is_long_enough = end - retain.reply_at >= _SHORTEST_REPLY - 1
    return is_long_enough and retain.reply.startswith(key.span(retain.reply_at, end))
