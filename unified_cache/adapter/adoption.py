"""Moves the slots of a request's row into the tree.

    0            anchor          shared            end
    | the tree's | both have it  | only the request | the request's, still
                   its copy is     the tree adopts
                   freed           these slots

The tree adopts window slots too wherever it has none, the middle part included.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unified_cache.adapter.pools import Pools, concatenate
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.tier import Tier


def adopt(
    tier: Tier,
    pools: Pools,
    anchor: Node,
    key: Key,
    end: int,
    row: Tensor,
    window_starts: Sequence[int],
) -> Node:
    """Return the node at `end`. The row has window slots from `window_starts` on."""
    tree = tier.tree
    node = tree.cut(*tree.descend(anchor, key, end))
    shared = node.end
    if shared > anchor.end:
        _give_up_duplicates(tier, pools, anchor.end, node, row, window_starts)
    if shared < end:
        node = tree.append(node, key, end, row[shared:end].to(torch.int64, copy=True))
        for window, start in zip(tier.windows, window_starts, strict=True):
            if start < end:
                window.fill(node, max(start, shared))
    return node


def _give_up_duplicates(
    tier: Tier, pools: Pools, start: int, node: Node, row: Tensor, window_starts: Sequence[int]
) -> None:
    spare = row[start : node.end].to(torch.int64, copy=True)
    for number, (window, first) in enumerate(zip(tier.windows, window_starts, strict=True)):
        covered, doubled = node.end, []
        for holder, low, high in window.gaps(node, first):
            if high < covered:
                doubled.append(row[high:covered])
            covered = low
            ours = spare[low - start : high - start]
            head, tail = low - holder.start, high - holder.start
            theirs = holder.kv[head:tail]
            if holder.locks or len(tier.windows) > 1:
                pools.move_window(number, ours, theirs)
            else:
                # Trading FULL slots leaves the mapping that a running forward pass may be reading.
                holder.kv = torch.cat([holder.kv[:head], ours, holder.kv[tail:]])
                ours.copy_(theirs)
            window.fill(holder, low)
        if first < covered:
            doubled.append(row[first:covered])
        if doubled:
            pools.free_window(number, concatenate(doubled))
    pools.free_kv(spare)
    row[start : node.end] = concatenate(tier.tree.pieces(node, start))
