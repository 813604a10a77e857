"""Brings a hit to its request: a copy of the state, or the whole resume point from the host."""

from dataclasses import dataclass

from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req, Row
from unified_cache.adapter.reclaim import Reclaimer
from unified_cache.adapter.role import Role
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.node import Node
from unified_cache.core.tier import Tier


@dataclass(eq=False)
class Restorer:
    _device: Tier
    _host: HostTier | None
    _pools: Pools
    _snapshots: Snapshots
    _reclaimer: Reclaimer
    _role: Role

    def __post_init__(self) -> None:
        # On a decode server, the request's slot is receiving the state after the whole prompt.
        self._loads_state = self._pools.has_state and self._role is not Role.DECODE

    def stage_state(self, kv: Row, point: Node, has_slot_coming: bool) -> Node:
        """Have the next forward pass copy the point's state. With no slot to copy it to, the match
        is a miss, and this returns the root.
        """
        if point.end and not (kv.holds_mamba or has_slot_coming):
            slot = self._snapshots.unused_slot()
            if slot is None:
                lock = self._device.lock(point)
                slot = self._snapshots.new_slot()
                self._device.unlock(lock)
            if slot is None:
                point = self._device.tree.root
            else:
                kv.mamba_pool_idx = slot[0]
        if point.end:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = point.state, False
        else:
            self.cancel_state(kv)
        return point

    @staticmethod
    def cancel_state(kv: Row) -> None:
        if kv.mamba_cow_src_index is not None:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = None, kv.holds_mamba

    def load_back(self, req: Req, handle: object) -> Node:
        """Load everything that the match promised, or nothing. Return where the request resumes."""
        host, anchor, kv = self._host, req.last_node, req.kv
        if host is None or (source := host.loadable(handle)) is None:
            return anchor
        device_lock, host_lock = self._device.lock(anchor), host.tier.lock(source)
        point = working = fresh = None
        if self._loads_state:
            fresh = None if kv.holds_mamba else self._snapshots.new_slot()
            working = kv.mamba_pool_idx.unsqueeze(0) if kv.holds_mamba else fresh
        if working is not None or not self._loads_state:
            point = host.load(source, anchor, working)
        self._device.unlock(device_lock)
        host.tier.unlock(host_lock)
        if point is None:
            if fresh is not None:
                self._reclaimer.give_up_state(fresh)
            return anchor
        if working is not None:
            kv.mamba_pool_idx, kv.mamba_cow_src_index = working[0], None
            kv.mamba_needs_clear = False
        return point
