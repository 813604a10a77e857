"""The points of one tier that clients have asked to keep, within a share of each pool."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unified_cache.core.holdings import RankedHoldings, Ranking, TenantOf
from unified_cache.core.node import Node
from unified_cache.core.protection import Protection
from unified_cache.core.slots import FULL, STATE, WINDOW
from unified_cache.core.tier import Tier
from unified_cache.core.tree import TreeObserver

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
