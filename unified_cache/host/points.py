"""Brings a resume point into a tier, whole: from another tier, or from storage."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node, key_of
from unified_cache.core.tree.slots import FULL, STATE, WINDOW, Borrowed, Slots
from unified_cache.core.tree.tier import Lock, Tier


class Payload(NamedTuple):
    """The parts of a resume point that the target lacks. None stands for nothing."""

    kv: Slots | None
    windows: list[Slots | None]
    state: Slots | None

    def by_pool(self) -> dict[int, Slots]:
        parts = {FULL: self.kv, **dict(enumerate(self.windows, WINDOW)), STATE: self.state}
        return {pool: slots for pool, slots in parts.items() if slots is not None}

    def sizes(self) -> dict[int, int]:
        """How many slots it takes of each pool that it needs."""
        return {pool: len(slots) for pool, slots in self.by_pool().items()}


def copy_point(
    source: Tier,
    point: Node,
    window_starts: Sequence[int],
    target: Tier,
    anchor: Node,
    transfer: Callable[[Payload], Payload | None],
    bind: Callable[[int, Slots, Slots], None] | None = None,
    lend: Callable[[Node, Node, int], None] | None = None,
) -> Lock | None:
    """Return a lock on the copy, or None if there was no room for it.

    `anchor` is any node of the target on the way. `transfer` turns source slots into new target
    slots, and may evict from the target. If the target names window slots by their FULL partners,
    `bind` is given each window's number, partners and slots. With `lend`, no KV is copied: the
    target borrows it, as in `Loans.lend`.
    """
    key = key_of(point, anchor.end)
    shared = target.tree.cut(*target.tree.descend(anchor, key, point.end))
    # What the target has already must survive the evictions that make room for the rest.
    kept = target.lock(shared, window_starts=window_starts)
    had_point = shared.end == point.end and shared.resumable

    join, windows = source.tree.join, []
    for ours, theirs, first in zip(source.windows, target.windows, window_starts, strict=False):
        gaps = [(start, end) for _, start, end in reversed(theirs.gaps(shared, first))]
        if shared.end < point.end:
            gaps.append((max(first, shared.end), point.end))
        pieces = [piece for start, end in gaps for piece in ours.pieces(point, start, end)]
        windows.append(join(pieces) if pieces else None)
    pieces = [] if lend else source.tree.pieces(point, shared.end)
    arrived = None
    if not any(isinstance(piece, Borrowed) for piece in pieces):  # else its lender has gone unsaved
        kv = join(pieces) if pieces else None
        arrived = transfer(Payload(kv, windows, None if had_point else point.state))
    if arrived is None:
        target.unlock(kept)
        return None

    copy = shared
    if shared.end < point.end:
        kv = Borrowed(point.end - shared.end) if lend else arrived.kv
        assert kv is not None
        copy = target.tree.append(shared, key, point.end, kv)
    for number, (first, slots) in enumerate(zip(window_starts, arrived.windows, strict=True)):
        window, at = target.windows[number], 0
        for node, start, end in reversed(window.gaps(copy, first)):
            assert slots is not None
            piece, at = slots[at : at + end - start], at + end - start
            if bind is not None:
                bind(number, node.kv[start - node.start : end - node.start], piece)
            window.fill(node, start, None if bind else piece)
    target.copy_usage(copy, point)
    target.make_point(copy, window_starts, arrived.state)
    lock = target.lock(copy, window_starts=window_starts or None)
    if lend:
        lend(point, copy, shared.end)
    target.unlock(kept)
    return lock


def shared_depth(point: Node, target: Tier, anchor: Node) -> int:
    """How much of the KV down to `point` the target has. `anchor` is as for `copy_point`."""
    return target.tree.descend(anchor, key_of(point, anchor.end), point.end)[1]


def place_point(
    tier: Tier, anchor: Node, key: Key, depth: int, kind: Kind, payload: Payload
) -> Node:
    """Make a point of slots that have been filled elsewhere: the KV from the anchor's end on, whole
    windows and the state. What the tier has already is given up.
    """
    point = tier.tree.cut(*tier.tree.descend(anchor, key, depth))
    if payload.kv is not None:
        had, used = point.end - anchor.end, depth - anchor.end
        for spare in payload.kv[:had], payload.kv[used:]:
            if len(spare):
                tier.backlog.add(spare, len(spare))
        if had < used:
            point = tier.tree.append(point, key, depth, payload.kv[had:used])
    starts = [window.start_for(depth) for window in tier.windows]
    for window, first, slots in zip(tier.windows, starts, payload.windows, strict=True):
        assert slots is not None
        end = depth
        for node, gap_start, gap_end in [*window.gaps(point, first), (None, first, first)]:
            if gap_end < end:
                window.backlog.add(slots[gap_end - first : end - first], end - gap_end)
            if node is not None:
                window.fill(node, gap_start, slots[gap_start - first : gap_end - first])
            end = gap_start
    state = payload.state
    if state is not None and point.resumable:
        tier.states.backlog.add(state, 1)
        state = None
    if not point.resumable:
        point.kind = kind
    tier.make_point(point, starts, state)
    return point
