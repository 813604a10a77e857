"""Moves the slots of a request's row into the tree.

    0            anchor          shared            end
    | the tree's | both have it  | only the request | the request's, still
                   its copy is     the tree adopts
                   freed           these slots

The tree adopts window slots too wherever it has none, the middle part included.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertResult
from torch import Tensor

from unified_cache.adapter.pools import Pools, concatenate, own_copy
from unified_cache.core.key import Key
from unified_cache.core.node import Kind, Node
from unified_cache.core.tier import Tier
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


def adopt(
    tier: Tier,
    pools: Pools,
    anchor: Node,
    key: Key,
    end: int,
    row: Tensor,
    window_starts: Sequence[int],
    req: Any = None,
) -> Node:
    """Return the node at `end`. The row has window slots from `window_starts` on."""
    tree = tier.tree
    node = tree.cut(*tree.descend(anchor, key, end))
    shared = node.end
    if shared > anchor.end:
        _give_up_duplicates(tier, pools, anchor.end, node, row, window_starts, req)
    if shared < end:
        node = tree.append(node, key, end, own_copy(row[shared:end]))
        for window, start in zip(tier.windows, window_starts, strict=True):
            if start < end:
                window.fill(node, max(start, shared))
    return node


def _give_up_duplicates(
    tier: Tier,
    pools: Pools,
    start: int,
    node: Node,
    row: Tensor,
    window_starts: Sequence[int],
    req: Any,
) -> None:
    pools.free(tier)  # windows that await freeing are named by FULL slots that are about to go
    spare = own_copy(row[start : node.end])
    frees: list[Callable[[], None]] = []
    for number, (window, first) in enumerate(zip(tier.windows, window_starts, strict=True)):
        covered, doubled = node.end, []
        for holder, low, high in window.gaps(node, first):
            if high < covered:
                doubled.append(spare[high - start : covered - start])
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
            doubled.append(spare[first - start : covered - start])
        if doubled:
            frees.append(partial(pools.free_window, number, concatenate(doubled)))
    sent = range(0) if req is None else pools.sent(req)
    if sent and sent.start < node.end and (count := min(sent.stop, node.end) - start) > 0:
        tier.held[req] = [*tier.held.get(req, ()), spare[:count]]
        spare = spare[count:]
    if len(spare):
        frees.append(partial(pools.free_kv, spare))
    if pools.deferred is None:
        for free in frees:
            free()
    else:
        pools.deferred += frees
    row[start : node.end] = concatenate(tier.tree.pieces(node, start))


def insert(usage: Usage, pools: Pools, params: Any) -> Any:
    """Store a prefix that no request holds, given as SGLang's `InsertParams`."""
    tier, key = usage.tier, pools.key(params.key)
    tree, end = tier.tree, key.length - key.length % tier.shape.page
    if tier.shape.has_state and (params.mamba_value is None or end != key.length):
        raise ValueError("insert needs the mamba state at the end of a key of whole pages.")
    if not end:
        return InsertResult(prefix_len=0, last_device_node=tree.root)
    shared = tree.descend(tree.root, key, end)[1]
    anchor = tree.cut(*tree.descend(tree.root, key, params.prev_prefix_len))
    firsts = [window.first(end) for window in tier.windows]
    for window, first in zip(tier.windows, firsts, strict=True):
        if window.live_from(anchor, first) > first:
            raise ValueError("insert needs the window before prev_prefix_len to be cached.")
    row, starts = params.value.clone(), [max(first, anchor.end) for first in firsts]
    for number, start in enumerate(starts):
        if start > anchor.end:
            pools.free_window(number, row[anchor.end : start])
    node = adopt(tier, pools, anchor, key, end, row, starts)
    had_state = node in tier.states.slots
    usage.stamp(Visit(params.priority), key, node, Kind.PROMPT_END)
    lock = tier.lock(node)
    tier.mark(node, firsts, None if had_state else params.mamba_value)
    tier.unlock(lock)
    pools.free(tier)
    return InsertResult(prefix_len=shared, last_device_node=node, mamba_exist=had_state)
