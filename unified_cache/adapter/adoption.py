"""Moves the slots of a row into the tree, and returns those that the tree had already.

    0            anchor          shared            end
    | the tree's | both have it  | only the request | the request's, still
                   its copy is     the tree adopts
                   a duplicate     these slots

The tree adopts window slots too wherever it has none, the middle part included.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unified_cache.adapter.pools import concatenate, own_copy
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.shortcuts import undo_shortcut
from unified_cache.core.tier import Tier


class Duplicates(NamedTuple):
    """Slots that now belong to nobody."""

    start: int
    """The position of the first."""
    kv: Tensor
    windows: dict[int, Tensor]
    """For each window that has any, the FULL slots that name them."""


class Adoption:
    def __init__(self, tier: Tier, move_window: Callable[[int, Tensor, Tensor], None]) -> None:
        self._tier = tier
        self._move_window = move_window

    def adopt(
        self, anchor: Node, key: Key, end: int, row: Tensor, window_starts: Sequence[int]
    ) -> tuple[Node, Duplicates | None]:
        """Return the node at `end`. The row has window slots from `window_starts` on."""
        tree = self._tier.tree
        node = tree.cut(*tree.descend(anchor, key, end))
        shared, duplicates = node.end, None
        if shared > anchor.end:
            duplicates = self._share(anchor.end, node, row, window_starts)
        if shared < end:
            node = tree.append(node, key, end, own_copy(row[shared:end]))
            for number, start in enumerate(window_starts):
                if start < end:
                    self._tier.windows[number].fill(node, max(start, shared))
        return node, duplicates

    def _share(
        self, start: int, node: Node, row: Tensor, window_starts: Sequence[int]
    ) -> Duplicates:
        """Point the row at the tree's slots, from `start` to the node's end."""
        tier = self._tier
        kv, windows = own_copy(row[start : node.end]), {}
        for number, (window, first) in enumerate(zip(tier.windows, window_starts, strict=True)):
            covered, doubled = node.end, []
            for holder, low, high in window.gaps(node, first):
                if high < covered:
                    doubled.append(kv[high - start : covered - start])
                covered = low
                self._fill_gap(number, holder, low, kv[low - start : high - start])
            if first < covered:
                doubled.append(kv[first - start : covered - start])
            if doubled:
                windows[number] = concatenate(doubled)
        row[start : node.end] = concatenate(tier.tree.pieces(node, start))
        return Duplicates(start, kv, windows)

    def _fill_gap(self, window: int, holder: Node, start: int, ours: Tensor) -> None:
        """Give a node the window slots of `ours`, which then names FULL slots without any."""
        undo_shortcut(holder)
        head = start - holder.start
        tail = head + ours.numel()
        theirs = holder.kv[head:tail]
        if holder.locks or len(self._tier.windows) > 1:
            self._move_window(window, ours, theirs)
        else:
            # Trading FULL slots leaves the mapping that a running forward pass may be reading.
            holder.kv = torch.cat([holder.kv[:head], ours, holder.kv[tail:]])
            ours.copy_(theirs)
        self._tier.windows[window].fill(holder, start)
