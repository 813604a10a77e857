"""Copies a resume point, whole, from one tier into another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from unified_cache.core.node import Node, key_of
from unified_cache.core.slots import FULL, STATE, WINDOW, Slots
from unified_cache.core.tier import Lock, Tier


class Payload(NamedTuple):
    """The parts of a resume point that the target lacks. None stands for nothing."""

    kv: Slots | None
    windows: list[Slots | None]
    state: Slots | None

    def sizes(self) -> dict[int, int]:
        """How many slots it takes of each pool that it needs."""
        parts = {FULL: self.kv, **dict(enumerate(self.windows, WINDOW)), STATE: self.state}
        return {pool: len(slots) for pool, slots in parts.items() if slots is not None}


def copy_point(
    source: Tier,
    point: Node,
    window_starts: Sequence[int],
    target: Tier,
    anchor: Node,
    transfer: Callable[[Payload], Payload | None],
    bind: Callable[[int, Slots, Slots], None] | None = None,
) -> Lock | None:
    """Return a lock on the copy, or None if there was no room for it.

    `anchor` is any node of the target on the way. `transfer` turns source slots into new target
    slots, and may evict from the target. If the target names window slots by their FULL partners,
    `bind` is given each window's number, partners and slots.
    """
    key = key_of(point, anchor.end)
    shared = target.tree.cut(*target.tree.descend(anchor, key, point.end))
    # What the target has already must survive the evictions that make room for the rest.
    hold = target.lock(shared, window_starts=window_starts)
    had_point = shared.end == point.end and shared.resumable

    join, windows = source.tree.join, []
    for ours, theirs, first in zip(source.windows, target.windows, window_starts, strict=False):
        gaps = [(start, end) for _, start, end in reversed(theirs.gaps(shared, first))]
        if shared.end < point.end:
            gaps.append((max(first, shared.end), point.end))
        pieces = [piece for start, end in gaps for piece in ours.pieces(point, start, end)]
        windows.append(join(pieces) if pieces else None)
    kv = join(source.tree.pieces(point, shared.end)) if shared.end < point.end else None
    arrived = transfer(Payload(kv, windows, None if had_point else source.states.slots.get(point)))
    if arrived is None:
        target.unlock(hold)
        return None

    copy = shared
    if kv is not None and arrived.kv is not None:
        copy = target.tree.append(shared, key, point.end, arrived.kv)
    for number, (first, slots) in enumerate(zip(window_starts, arrived.windows, strict=True)):
        window, at = target.windows[number], 0
        for node, start, end in reversed(window.gaps(copy, first)):
            assert slots is not None
            piece, at = slots[at : at + end - start], at + end - start
            if bind is not None:
                bind(number, node.kv[start - node.start : end - node.start], piece)
            window.fill(node, start, None if bind else piece)
    target.take_past(copy, point)
    target.mark(copy, window_starts, arrived.state)
    lock = target.lock(copy, window_starts=window_starts or None)
    target.unlock(hold)
    return lock


def shared_depth(point: Node, target: Tier, anchor: Node) -> int:
    """How much of the KV down to `point` the target has. `anchor` is as for `copy_point`."""
    return target.tree.descend(anchor, key_of(point, anchor.end), point.end)[1]
