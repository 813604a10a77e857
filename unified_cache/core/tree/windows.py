"""The SWA component: which positions still have sliding-window KV, and who needs it.

A window always ends at a node's end, so a node's live part is a suffix. Resume points *claim* a
window and locks *pin* one, each by noting its first position on the nodes that it covers. What
is neither claimed nor pinned is given up at once. No operation looks further back than one window.

With a window of 100, points at 250 and 300 claim from 150 and from 200 on. Dropping the point at
250 frees 150 to 200, unless a request that resumed there still pins it.
"""

from collections.abc import Callable

from msgspec import field

from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import Backlog, Join, Slots, Untracked, untracked
from unified_cache.core.tree.tree import TreeObserver


class Span(Untracked):
    """The live suffix of one node."""

    start: int
    slots: Slots | None = None
    """None where the engine names window slots by their FULL partners."""
    # First position -> how many windows begin there.
    claims: dict[int, int] = field(default_factory=dict)
    pins: dict[int, int] = field(default_factory=dict)
    pinned: int = 0


class Window(TreeObserver):
    def __init__(self, length: int, page: int, join: Join) -> None:
        self.length = -(-length // page) * page
        self.size = 0
        self.locked = 0
        self.spans: dict[Node, Span] = {}
        self.claimed_from: dict[Node, int] = {}
        self.backlog = Backlog()
        self.meter: Callable[[Node, int], None] | None = None
        self._join = join

    def start_for(self, depth: int) -> int:
        """The first position that a request resuming at `depth` reads."""
        return depth - self.length if depth > self.length else 0

    def live_from(self, node: Node, first: int) -> int:
        """Where the unbroken live run that reaches the node's end begins, `first` at the least."""
        while node.end > first:
            span = self.spans.get(node)
            if span is None:
                return node.end
            if span.start > node.start:
                return max(span.start, first)
            node = node.parent
        return first

    def gaps(self, node: Node, first: int) -> list[tuple[Node, int, int]]:
        """The dead ranges from `first` to the node's end, deepest first."""
        gaps = []
        while node.end > first:
            span = self.spans.get(node)
            start, end = max(first, node.start), span.start if span else node.end
            if start < end:
                gaps.append((node, start, end))
            node = node.parent
        return gaps

    def pieces(self, node: Node, start: int, end: int) -> list[Slots]:
        """The slots of a live range on the path to `node`, in order."""
        pieces = []
        while node.end > start:
            if node.start < end:
                span = self.spans[node]
                pieces.append(self._slots(node, span, max(start, node.start), min(end, node.end)))
            node = node.parent
        pieces.reverse()
        return pieces

    def fill(self, node: Node, start: int, slots: Slots | None = None) -> None:
        """Take over a gap. Claim or pin it next."""
        span = self._span(node)
        self.size += span.start - start
        if self.meter is not None:
            self.meter(node, span.start - start)
        if slots is not None:
            below = None if span.start == node.end else span.slots
            slots = slots if below is None else self._join([slots, below])
            span.slots = untracked(slots, len(self.spans))
        span.start = start
        self._settle(node, span, free=False)

    def claim(self, point: Node, first: int | None) -> None:
        """Make the point keep the window from `first` on, or none, in place of what it kept."""
        before = self.claimed_from.pop(point, None)
        if first is not None:
            self.claimed_from[point] = first
            node = point
            while node.end > first:
                claims = self._span(node).claims
                claims[first] = claims.get(first, 0) + 1
                node = node.parent
        if before is not None:
            node = point
            while node.end > before:
                span = self.spans[node]
                _take_one(span.claims, before)
                self._settle(node, span)
                node = node.parent

    def pin(self, node: Node, first: int) -> None:
        while node.end > first:
            span = self._span(node)
            count = span.pins[first] = span.pins.get(first, 0) + 1
            if count == 1:
                self._settle(node, span, free=False)
            node = node.parent

    def unpin(self, node: Node, first: int) -> list[Node]:
        """Undo `pin`, and return the points that may no longer be pinned."""
        loosened = []
        while node.end > first:
            span = self.spans[node]
            if _take_one(span.pins, first):
                self._settle(node, span)
                if node in self.claimed_from:
                    loosened.append(node)
            node = node.parent
        return loosened

    def can_shrink(self, point: Node) -> bool:
        """Whether the point claims anything that no lock pins."""
        first = self.claimed_from.get(point)
        if first is None:
            return False
        pins = self.spans[point].pins
        return not pins or min(pins) > first

    def can_merge(self, upper: Node, lower: Node) -> bool:
        span = self.spans.get(upper)
        return span is None or span.start == upper.end or self.spans[lower].start == lower.start

    def split(self, upper: Node, lower: Node) -> None:
        tail = self.spans.get(lower)
        if tail is None:
            return
        depth = upper.end
        head = Span(min(tail.start, depth))
        head.claims = {first: n for first, n in tail.claims.items() if first < depth}
        head.pins = {first: n for first, n in tail.pins.items() if first < depth}
        if not (head.claims or head.pins):
            return
        if tail.slots is not None:
            at = depth - head.start
            head.slots, tail.slots = tail.slots[:at], tail.slots[at:]
        tail.start = max(tail.start, depth)
        self.spans[upper] = head
        self._settle(upper, head, free=False)
        self._settle(lower, tail, free=False)

    def merging(self, upper: Node, lower: Node) -> None:
        head = self.spans.pop(upper, None)
        if head is None or head.start == upper.end:
            return
        tail = self.spans[lower]
        tail.start = head.start
        tail.pinned += head.pinned
        if head.slots is not None and tail.slots is not None:
            tail.slots = self._join([head.slots, tail.slots])

    def _span(self, node: Node) -> Span:
        span = self.spans.get(node)
        if span is None:
            span = self.spans[node] = Span(node.end)
        return span

    @staticmethod
    def _slots(node: Node, span: Span, start: int, end: int) -> Slots:
        if span.slots is None:
            return node.kv[start - node.start : end - node.start]
        return span.slots[start - span.start : end - span.start]

    def _settle(self, node: Node, span: Span, free: bool = True) -> None:
        """Recount what is pinned, and free what nobody needs."""
        needed = min(span.pins) if span.pins else node.end
        pinned = node.end - (needed if needed > span.start else span.start)
        self.locked += pinned - span.pinned
        span.pinned = pinned
        if not free:
            return
        if span.claims:
            claimed = min(span.claims)
            needed = claimed if claimed < needed else needed
        if needed > span.start:
            self.backlog.add(self._slots(node, span, span.start, needed), needed - span.start)
            if span.slots is not None:
                span.slots = untracked(span.slots[needed - span.start :], len(self.spans))
            self.size -= needed - span.start
            if self.meter is not None:
                self.meter(node, span.start - needed)
            span.start = needed
        if needed == node.end:
            del self.spans[node]


def _take_one(counts: dict[int, int], first: int) -> bool:
    """Return whether it was the last."""
    others = counts.pop(first) - 1
    if others:
        counts[first] = others
    return not others
