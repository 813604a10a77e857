"""The one way into the device's tree, for a request's checkpoint and for a bare prefix."""

from collections.abc import Sequence

from sglang.srt.mem_cache.base_prefix_cache import InsertParams, InsertResult
from torch import Tensor

from unified_cache.adapter.adoption import Adoption
from unified_cache.adapter.placement import Checkpoint
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.reclaim import Reclaimer
from unified_cache.core.attempt import Attempt
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.record import Kind
from unified_cache.core.tier import Lock, Tier
from unified_cache.core.usage import Usage


class Store:
    def __init__(
        self, device: Tier, usage: Usage, reclaimer: Reclaimer, locks_states: bool
    ) -> None:
        self._device = device
        self._usage = usage
        self._reclaimer = reclaimer
        self._locks_states = locks_states
        self._adoption = Adoption(device, reclaimer.move_window)

    def put(
        self,
        checkpoint: Checkpoint,
        attempt: Attempt,
        key: Key,
        anchor: Node,
        row: Tensor,
        own_window_starts: Sequence[int],
        state: Tensor | None,
        req: Req | None = None,
    ) -> Lock:
        """The tree takes the row from `anchor` on, and the state. Return a lock on the new end."""
        device, depth, kind = self._device, checkpoint.depth, checkpoint.kind
        node, duplicates = self._adoption.adopt(anchor, key, depth, row, own_window_starts)
        if duplicates is not None:
            self._reclaimer.give_up_duplicates(duplicates, req)
        if kind is None:
            return device.lock(node, False, checkpoint.window_starts)
        self._usage.checkpoint(attempt, key, node, kind)
        if state is not None:
            device.states.put(node, state)
        lock = device.lock(node, self._locks_states)  # first, so that the point is not queued
        device.mark(node, checkpoint.window_starts)
        return lock

    def insert(self, key: Key, params: InsertParams) -> InsertResult:
        """Store a prefix that no request holds. The cache owns the given slots afterwards."""
        device, tree = self._device, self._device.tree
        end = key.length - key.length % device.shape.page
        if device.shape.has_state and (params.mamba_value is None or end != key.length):
            raise ValueError("insert needs the mamba state at the end of a key of whole pages.")
        if not end:
            return InsertResult(prefix_len=0, last_device_node=tree.root)
        node, shared = tree.descend(tree.root, key, end)
        had_state = node.end == shared == end and node.state is not None
        anchor = tree.cut(*tree.descend(tree.root, key, params.prev_prefix_len))
        starts = [window.start_for(end) for window in device.windows]
        for window, start in zip(device.windows, starts, strict=True):
            if window.live_from(anchor, start) > start:
                raise ValueError("insert needs the window before prev_prefix_len to be cached.")
        row, own_starts = params.value.clone(), [max(start, anchor.end) for start in starts]
        for number, start in enumerate(own_starts):
            if start > anchor.end:
                self._reclaimer.give_up_window(number, row[anchor.end : start])
        checkpoint = Checkpoint(end, Kind.PROMPT_END, starts)
        state = None if had_state else params.mamba_value
        lock = self.put(checkpoint, Attempt(params.priority), key, anchor, row, own_starts, state)
        device.unlock(lock)
        return InsertResult(prefix_len=shared, last_device_node=lock.node, mamba_exist=had_state)
