"""The host tier: a second tree of resume points, in SGLang's host pools.

Each tier prunes and evicts on its own, and a resume point moves between them as a whole. While a
copy is under way, a lock on either side keeps its slots, however the nodes are split meanwhile.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from unified_cache.adapter.host.transfers import Transfers
from unified_cache.adapter.pools import Pools
from unified_cache.core.key import Key
from unified_cache.core.mirror import Parcel, copy_point, shared_depth
from unified_cache.core.node import FULL, Kind, Node, Slots
from unified_cache.core.policies.base import previous_point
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
        self.loading: Counter[Node] = Counter()
        """Points of either tier that a copy is still writing to."""
        self.on_lost: Callable[[int], None] | None = None
        """Told how many FULL tokens the device evicts that the host does not have."""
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

    def can_load(self, handle: object) -> bool:
        """A hit may be gone already: making room on the device can write over it."""
        return (
            isinstance(handle, HostHit)
            and handle.node.resumable
            and handle.node not in self.loading
        )

    def before_evicting(self, amounts: Iterable[tuple[int, int]]) -> None:
        """Wait for the copies under way, rather than let their locks make an allocation fail."""
        if any(n > 0 and n > self._device.evictable(pool) for pool, n in amounts):
            self.transfers.finish_writes()
            self.transfers.finish_loads()

    def settle(self) -> None:
        """Call between evicting from the device and freeing: the copies must have left."""
        if self._write_back:
            self.transfers.finish_writes()

    def evict(self, pool: int, amount: int) -> int:
        component = self.tier.components[pool]
        before = component.size
        if self._write_back and pool == FULL:
            self._drop_duplicates(before - amount)
        self.tier.evict(pool, amount - (before - component.size))
        self.transfers.free(self.tier)
        return before - component.size

    def unlock(self, lock: Lock) -> None:
        self.tier.unlock(lock)
        self.transfers.free(self.tier)

    def load(self, point: Node, anchor: Node, working_slot: Slots | None) -> Node | None:
        """Queue a host point's way back to the device, its state also into a request's slot."""
        self._pools.free(self._device)  # a waiting window's partners may be about to get another
        # A copy on the device would run before the state has arrived there.
        state_copy = None if working_slot is None else (self.tier.states.slots[point], working_slot)
        holds = ExitStack()
        holds.callback(self.unlock, self.tier.lock(point))
        target = copy_point(
            self.tier,
            point,
            [window.first(point.end) for window in self.tier.windows],
            self._device,
            anchor,
            lambda parcel: self.transfers.load(parcel, holds, state_copy),
            self._pools.bind_window,
        )
        if target is None:
            holds.close()
            self._pools.free(self._device)
            return None
        self.transfers.aim_last_load()
        holds.callback(self._unlock_device, target)
        self._expect(target.node, holds)
        self._pair(target.node, point)
        return target.node

    def _back_up(self, point: Node, hold_source: bool) -> None:
        if not point.end or point in self._twins:
            return
        windows = self._device.windows if self.tier.windows else []
        firsts = [window.claimed_from[point] for window in windows]
        holds, copying = ExitStack(), False

        def write(parcel: Parcel) -> Parcel | None:
            nonlocal copying
            if not (sizes := parcel.sizes()):
                return parcel
            copying = True
            return self.transfers.write(parcel, holds) if self._make_room(sizes) else None

        target = copy_point(self._device, point, firsts, self.tier, self._host_anchor(point), write)
        if target is not None:
            self._pair(point, target.node)
            holds.callback(self.unlock, target)
            if not copying:
                holds.close()
            elif hold_source:
                holds.callback(self._unlock_device, self._device.lock(point, firsts=firsts or None))
                self._expect(target.node, holds)
        self.transfers.free(self.tier)

    def _host_anchor(self, point: Node) -> Node:
        """The deepest node of the host that is known to lie on the way to a device point."""
        while point.end and point not in self._twins:
            point = point.parent
        return self._twins.get(point, self.tier.tree.root)

    def _make_room(self, sizes: dict[int, int]) -> bool:
        """Evict what the host's pools lack, but nothing for a copy that would fail even then."""
        shortfall = self.transfers.host_shortfall
        if any(shortfall(pool, size) > self.tier.evictable(pool) for pool, size in sizes.items()):
            return False
        for pool, size in sizes.items():
            self.evict(pool, shortfall(pool, size))
        return True

    def _drop_duplicates(self, size: int) -> None:
        """Shrink towards `size` by KV that the device has too: twins and the turns before them."""
        tier, queue = self.tier, self.tier.queues[FULL]
        while tier.tree.size > size and (point := queue.first()) in self._originals:
            while point and queue.evictable(point):
                above = point.parent if tier.shape.resumes_anywhere else previous_point(point)
                tier.drop(point, FULL)
                # The device may lack a fork's snapshot, which others will want.
                spare = tier.shape.resumes_anywhere or above.kind != Kind.FORK
                point = above if spare else None

    def _expect(self, node: Node, holds: ExitStack) -> None:
        self.loading[node] += 1
        holds.callback(self._arrived, node)

    def _arrived(self, node: Node) -> None:
        self.loading[node] -= 1
        if not self.loading[node]:
            del self.loading[node]

    def _unlock_device(self, lock: Lock) -> None:
        self._device.unlock(lock)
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
            self.tier.take_stats(twin, point)
            self.tier.reorder(twin)
        elif short is not None and self.on_lost is not None and not point.children:
            kept = shared_depth(point, self.tier, self._host_anchor(point))
            self.on_lost(point.end - max(kept, point.start))

    def _host_drops(self, twin: Node, short: int | None) -> None:
        if twin in self._originals:
            self._part(self._originals[twin], twin)
