"""Finds where a prompt can resume. Nothing here changes the cache."""

from torch import Tensor

from unified_cache.adapter.host.tier import HostHit, HostTier
from unified_cache.adapter.pools import concatenate
from unified_cache.core.key import Key
from unified_cache.core.node import Node, previous_point
from unified_cache.core.tier import Match, Tier
from unified_cache.core.untracked import Untracked

Handle = Node | Match
"""SGLang's name for a place on the device. Only a probe that ends within a node gets a `Match`."""


class Hit(Untracked):
    handle: Handle
    depth: int
    """On the device."""
    host: HostHit | None
    """If the host can resume deeper."""
    kv_depth: int
    """How deep FULL KV alone matches, in either tier."""
    state_fork: int
    """Where the request should track a state for others, if that is past the hit."""


class Matcher:
    def __init__(
        self, device: Tier, host: HostTier | None, state_grid: int, no_slots: Tensor
    ) -> None:
        self._device = device
        self._host = host
        self._state_grid = state_grid
        self._no_slots = no_slots

    def probe(self, key: Key) -> Hit:
        """For a caller that brings no request."""
        match = self.on_device(key)
        node, depth, kv_depth = match
        on_host = None
        if (deeper := self.on_host(key)) is not None:
            kv_depth = max(kv_depth, deeper.kv_depth)
            on_host = HostHit(deeper.node, deeper.depth, depth) if deeper.depth > depth else None
        handle = node if node.resumable and node.end == depth else match
        return Hit(handle, depth, on_host, kv_depth, self.on_state_grid(kv_depth))

    def on_device(self, key: Key) -> Match:
        match = self._device.match(key)
        if self._host is None or not self._device.shape.has_state:
            return match
        node = match.node
        while node in self._host.loading:  # its state cannot be copied yet
            node = previous_point(node)
        return Match(node, node.end, match.kv_depth)

    def on_host(self, key: Key) -> Match | None:
        return None if self._host is None else self._host.tier.match(key)

    def on_state_grid(self, depth: int) -> int:
        """The last position at which the scheduler can track a state. 0 if the model has none."""
        return depth - depth % self._state_grid if self._state_grid else 0

    def slots(self, handle: Handle, length: int | None = None) -> Tensor:
        """The FULL slots down to a handle, or the first `length` of them."""
        node, depth = handle[:2] if isinstance(handle, Match) else (handle, handle.end)
        path = concatenate(self._device.tree.pieces(node) or [self._no_slots])
        length = depth if length is None else length
        return path if length == node.end else path[:length]
