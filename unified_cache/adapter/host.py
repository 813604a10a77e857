"""The host tier: a second tree of resume points, in SGLang's host pools.

Each tier prunes and evicts on its own, and a resume point moves between them as a whole. While a
copy is under way, a lock on either side keeps its slots, however the nodes are split meanwhile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.transfers import Transfers
from unified_cache.core.key import Key
from unified_cache.core.mirror import Parcel, copy_point
from unified_cache.core.node import Node, Slots
from unified_cache.core.tier import Lock, Tier

# Outweighs the shields of sessions and queued requests.
_TWIN_SHIELD = 4


class HostHit(NamedTuple):
    """The handle of a match that needs a load."""

    node: Node
    device_hit: int


class HostTier:
    def __init__(
        self, device: Tier, tier: Tier, pools: Pools, transfers: Transfers, write_policy: str
    ) -> None:
        self.tier = tier
        self.transfers = transfers
        self.loading: dict[Node, int] = {}
        """Device points whose copy has not arrived yet."""
        self.on_lost: Callable[[Node], None] | None = None
        """Called when the device evicts a point that the host does not have."""
        self._device = device
        self._pools = pools
        self._write_back = write_policy == "write_back"
        self._selective = write_policy == "write_through_selective"
        self._twins: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        # Write-back can copy a point again when the time comes, so there a twin is only in the
        # way. Write-through has just the one chance.
        self._twin_shield = -_TWIN_SHIELD if self._write_back else _TWIN_SHIELD
        device.on_drop.append(self._device_drops)
        tier.on_drop.append(self._host_drops)

    def match(self, key: Key, device_hit: int) -> tuple[Node | None, int]:
        """Return the host's resume point if it is the deeper one, and the depth of its KV."""
        node, kv_depth = self.tier.match(key)
        return node if node.end > device_hit else None, kv_depth

    def offer(self, point: Node, reused: bool) -> None:
        """A device point has just been stored or restored."""
        if not self._write_back and (reused or not self._selective):
            self._back_up(point, hold_source=True)

    def settle(self) -> None:
        """Call between evicting from the device and freeing: the copies must have left."""
        if self._write_back and self.transfers.writes:
            self.transfers.finish_writes()

    def evict(self, pool: int, amount: int) -> int:
        component = self.tier.components[pool]
        before = component.size
        self.tier.evict(pool, amount)
        self.transfers.free(self.tier)
        return before - component.size

    def unlock(self, lock: Lock) -> None:
        self.tier.unlock(lock)
        self.transfers.free(self.tier)

    def load(self, point: Node, anchor: Node, working_slot: Slots | None) -> Node | None:
        """Queue a host point's way back to the device, its state also into a request's slot."""
        source = self.tier.lock(point)
        # A copy on the device would run before the state has arrived there.
        state_copy = None if working_slot is None else (self.tier.states.slots[point], working_slot)
        target = copy_point(
            self.tier,
            point,
            [window.first(point.end) for window in self.tier.windows],
            self._device,
            anchor,
            lambda parcel: self.transfers.load(parcel, state_copy),
            self._pools.bind_window,
        )
        if target is None:
            self.unlock(source)
            self._pools.free(self._device)
            return None
        self.transfers.finish_load()
        node = target.node
        self.loading[node] = self.loading.get(node, 0) + 1
        self._pair(node, point)

        def arrived() -> None:
            if (others := self.loading.pop(node) - 1) > 0:
                self.loading[node] = others
            self._release(target, source)

        self.transfers.loads[self.transfers.last] = arrived
        return node

    def _back_up(self, point: Node, hold_source: bool) -> None:
        if not point.end or point in self._twins:
            return
        above = point.parent
        while above.end and above not in self._twins:
            above = above.parent
        anchor = self._twins.get(above, self.tier.tree.root)
        windows = self._device.windows if self.tier.windows else []
        firsts = [window.claimed_from[point] for window in windows]
        queued = []

        def write(parcel: Parcel) -> Parcel | None:
            if (
                parcel.kv is None
                and parcel.state is None
                and all(w is None for w in parcel.windows)
            ):
                return parcel
            queued.append(parcel)
            return self.transfers.write(parcel)

        target = copy_point(self._device, point, firsts, self.tier, anchor, write)
        if target is not None:
            self._pair(point, target.node)
            if queued:
                source = self._device.lock(point, firsts=firsts or None) if hold_source else None
                self.transfers.writes[self.transfers.last] = lambda: self._release(source, target)
            else:
                self.tier.unlock(target)
        self.transfers.free(self.tier)

    def _release(self, device_lock: Lock | None, host_lock: Lock) -> None:
        self.unlock(host_lock)
        if device_lock is not None:
            self._device.unlock(device_lock)
            self._pools.free(self._device)

    def _pair(self, original: Node, twin: Node) -> None:
        if original not in self._twins and twin not in self._originals:
            self._twins[original], self._originals[twin] = twin, original
            twin.shield += self._twin_shield
            self.tier.reorder(twin)

    def _part(self, original: Node, twin: Node) -> None:
        del self._twins[original], self._originals[twin]
        twin.shield -= self._twin_shield

    def _device_drops(self, point: Node, short: int | None) -> None:
        if self._write_back and short is not None:
            self._back_up(point, hold_source=False)
        twin = self._twins.get(point)
        if twin is not None:
            self._part(point, twin)
            twin.take_stats(point)
            self.tier.reorder(twin)
        elif short is not None and self.on_lost is not None:
            self.on_lost(point)

    def _host_drops(self, twin: Node, short: Any) -> None:
        if twin in self._originals:
            self._part(self._originals[twin], twin)
