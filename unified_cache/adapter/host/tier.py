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
from unified_cache.adapter.reclaim import Reclaimer
from unified_cache.core.hits import HitCounts
from unified_cache.core.mirror import Payload, copy_point, shared_depth
from unified_cache.core.node import Node, previous_point
from unified_cache.core.protection import Protection
from unified_cache.core.record import Kind
from unified_cache.core.slots import FULL, Slots
from unified_cache.core.tier import Tier
from unified_cache.core.usage import Usage


class HostHit(NamedTuple):
    """The handle of a match that needs a load."""

    node: Node
    depth: int
    device_depth: int


class HostTier:
    def __init__(
        self,
        device: Tier,
        tier: Tier,
        pools: Pools,
        transfers: Transfers,
        reclaimer: Reclaimer,
        usage: Usage,
    ) -> None:
        self.tier = tier
        self.transfers = transfers
        self.loading: Counter[Node] = Counter()
        """Points of either tier that a copy is still writing to."""
        self.on_lost: Callable[[int], None] | None = None
        """Told how many FULL tokens the device evicts that the host does not have."""
        self._device = device
        self._pools = pools
        self._reclaimer = reclaimer
        self._write_back = transfers.write_policy == "write_back"
        self._twins: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        # Write-back can copy a point again when the time comes, so there a twin is only in the
        # way. Write-through has just the one chance.
        self._twin_protection = -1 if self._write_back else 1
        self._counts: HitCounts | None = None
        if transfers.write_policy == "write_through_selective":
            self._counts = HitCounts()
            device.observe(self._counts)
            tier.observe(self._counts)
            usage.on_reach.append(self._counts.reached)
        device.on_drop.append(self._device_drops)
        tier.on_drop.append(self._host_drops)

    def offer(self, point: Node, restored: bool) -> None:
        """A device point has just been stored or restored."""
        wanted = self._counts is None or restored or self._counts.hits(point) > 1
        if wanted and not self._write_back:
            self._back_up(point, hold_source=True)

    def loadable(self, handle: object) -> Node | None:
        """The point of a hit. It may be gone already: making room on the device writes over it."""
        if not isinstance(handle, HostHit):
            return None
        point = handle.node
        is_whole = point.resumable and point.end == handle.depth and point not in self.loading
        return point if is_whole else None

    def before_evicting(self, amounts: Iterable[tuple[int, int]]) -> None:
        """Wait for the copies under way, rather than let their locks make an allocation fail."""
        if any(n > 0 and n > self._device.evictable(pool) for pool, n in amounts):
            self.transfers.finish_writes()
            self.transfers.finish_loads()

    def evict(self, pool: int, amount: int) -> int:
        if pool >= len(self.tier.components):
            return 0  # SGLang has a host pool for a window that no hit needs
        component = self.tier.components[pool]
        before = component.size
        if self._write_back and pool == FULL:
            self._drop_duplicates(before - amount)
        self.tier.evict(pool, amount - (before - component.size))
        self._reclaimer.free_host()
        return before - component.size

    def load(self, point: Node, anchor: Node, working_slot: Slots | None) -> Node | None:
        """Queue a host point's way back to the device, its state also into a request's slot."""
        self._reclaimer.free_all()  # a waiting window's partners may be about to get another
        # A copy on the device would run before the state has arrived there.
        state_copy = None if working_slot is None else (self.tier.states.slots[point], working_slot)
        holds = ExitStack()
        holds.callback(self.tier.unlock, self.tier.lock(point))
        target = copy_point(
            self.tier,
            point,
            [window.start_for(point.end) for window in self.tier.windows],
            self._device,
            anchor,
            lambda payload: self.transfers.load(payload, holds, state_copy),
            self._pools.bind_window,
        )
        if target is None:
            holds.close()
            return None
        self.transfers.aim_last_load()
        holds.callback(self._device.unlock, target)
        self._expect(target.node, holds)
        self._pair(target.node, point)
        return target.node

    def _back_up(self, point: Node, hold_source: bool) -> None:
        if not point.end or point in self._twins:
            return
        windows = self._device.windows if self.tier.windows else []
        starts = [window.claimed_from[point] for window in windows]
        holds, copying = ExitStack(), False

        def write(payload: Payload) -> Payload | None:
            nonlocal copying
            if not (sizes := payload.sizes()):
                return payload
            copying = True
            return self.transfers.write(payload, holds) if self._make_room(sizes) else None

        target = copy_point(self._device, point, starts, self.tier, self._host_anchor(point), write)
        if target is not None:
            self._pair(point, target.node)
            holds.callback(self.tier.unlock, target)
            if not copying:
                holds.close()
            elif hold_source:
                holds.callback(
                    self._device.unlock, self._device.lock(point, window_starts=starts or None)
                )
                self._expect(target.node, holds)

    def _host_anchor(self, point: Node) -> Node:
        """The deepest node of the host that is known to lie on the way to a device point."""
        while point.end and point not in self._twins:
            point = point.parent
        return self._twins.get(point, self.tier.tree.root)

    def _make_room(self, sizes: dict[int, int]) -> bool:
        """Evict what the host's pools lack, but nothing for a copy that would fail even then."""
        self._reclaimer.free_host()
        shortfall = self.transfers.host_shortfall
        if any(shortfall(pool, size) > self.tier.evictable(pool) for pool, size in sizes.items()):
            return False
        for pool, size in sizes.items():
            self.evict(pool, shortfall(pool, size))
        return True

    def _drop_duplicates(self, size: int) -> None:
        """Shrink towards `size` by KV that the device has too: twins and the turns before them."""
        tier, queue = self.tier, self.tier.queues[FULL]
        while tier.tree.size > size and (point := queue.peek()) in self._originals:
            while point and queue.evictable(point):
                above = point.parent if tier.shape.resumes_anywhere else previous_point(point)
                tier.drop(point, FULL)
                # The device may lack a fork's snapshot, which others will want.
                goes_too = tier.shape.resumes_anywhere or above.kind != Kind.FORK
                point = above if goes_too else None

    def _expect(self, node: Node, holds: ExitStack) -> None:
        self.loading[node] += 1
        holds.callback(self._arrived, node)

    def _arrived(self, node: Node) -> None:
        self.loading[node] -= 1
        if not self.loading[node]:
            del self.loading[node]

    def _pair(self, original: Node, twin: Node) -> None:
        if original not in self._twins and twin not in self._originals:
            self._twins[original], self._originals[twin] = twin, original
            self.tier.protections.add(twin, Protection.ALSO_ON_DEVICE, self._twin_protection)
            self.tier.reorder(twin)

    def _part(self, original: Node, twin: Node) -> None:
        del self._twins[original], self._originals[twin]
        self.tier.protections.add(twin, Protection.ALSO_ON_DEVICE, -self._twin_protection)

    def _device_drops(self, point: Node, short: int | None) -> None:
        if self._write_back and short is not None:
            self._back_up(point, hold_source=False)
        twin = self._twins.get(point)
        if twin is not None:
            self._part(point, twin)
            self.tier.take_past(twin, point)
            self.tier.reorder(twin)
        elif short is not None and self.on_lost is not None and not point.children:
            kept = shared_depth(point, self.tier, self._host_anchor(point))
            self.on_lost(point.end - max(kept, point.start))

    def _host_drops(self, twin: Node, short: int | None) -> None:
        if twin in self._originals:
            self._part(self._originals[twin], twin)
