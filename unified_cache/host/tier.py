"""The host tier: a second tree of resume points, in SGLang's host pools.

Each tier prunes and evicts on its own, and a resume point moves between them as a whole. While a
copy is under way, a lock on either side keeps its slots, however the nodes are split meanwhile.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.eviction.release_hint import is_released
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.policies.simple import HitCounts
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node
from unified_cache.core.tree.slots import FULL, Borrowed, Slots
from unified_cache.core.tree.tier import Tier
from unified_cache.core.tree.tree import is_locked
from unified_cache.engine.pools import Pools, concatenate
from unified_cache.host.loans import Loans
from unified_cache.host.points import Payload, copy_point, place_point, shared_depth
from unified_cache.host.transfers import Transfers


class HostHit(NamedTuple):
    """The handle of a match that needs a load."""

    node: Node
    depth: int
    device_depth: int


class Backing(Protocol):
    """The storage tier. It is given points of the host."""

    def saved(self, point: Node, attempt: Attempt | None) -> None:
        """The device is copying it here. `attempt` has just made it, if it is not None."""

    def used(self, point: Node) -> None:
        """A request has a use for it."""


class HostTier:
    def __init__(
        self, *, device: Tier, tier: Tier, pools: Pools, transfers: Transfers, usage: Usage
    ) -> None:
        self.tier = tier
        self.transfers = transfers
        self.loading: Counter[Node] = Counter()
        """Points of either tier that a copy is still writing to."""
        self.on_lost: Callable[[int], None] | None = None
        """Told how many FULL tokens the device evicts that the host does not have."""
        self._device = device
        self._pools = pools
        self._write_back = transfers.write_policy == "write_back"
        self.loans = Loans(device.tree, tier.tree, self._recall) if self._write_back else None
        self._lends = self._write_back
        self._usage = usage
        self._backing: Backing | None = None
        # A device point's *twin* is its copy on the host, and the twin's *original* is that point.
        self._twins: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        # Under write-back, the host drops its copies of device points first, since they are copied
        # again on eviction. Under write-through it drops them last, since they never are.
        self._twin_protection = -1 if self._write_back else 1
        self._counts: HitCounts | None = None
        if transfers.write_policy == "write_through_selective":
            self._counts = HitCounts()
            device.observe(self._counts)
            tier.observe(self._counts)
            usage.on_reach.append(self._counts.reached)

    def close(self) -> None:
        """As `Tier.close`. No copy is under way."""
        self.tier.close()
        self.loans = None

    def back_with(self, backing: Backing | None) -> None:
        """A store is written from the host, which must then hold all of its KV itself."""
        self._backing, self._lends = backing, self._write_back and backing is None
        if self.loans is not None and not self._lends:
            self.loans.recall_all()

    def checkpointed(self, attempt: Attempt, point: Node) -> None:
        """A request has left a point on the device."""
        if self.loans is not None:
            if self._lends and point.end and point.kind == Kind.FORK:
                # With no state at the fork, KV that the host has may have been computed again.
                self.loans.note_doubled(point)
        elif self._counts is None or self._counts.hits(point) > 1:
            self._back_up(point, attempt if self._counts is None else None)
        elif (
            point.kind == Kind.PROMPT_END and attempt.origin and attempt.origin.depth > attempt.hit
        ):
            self._back_up(point)  # computing an evicted prefix again is a second use too

    def ended(self, attempt: Attempt) -> None:
        """A request has ended. Have the store keep its last point, for its next turn."""
        if self._backing is not None and attempt.point in self._twins:
            self._backing.used(self._twins[attempt.point])

    def keep(self, point: Node) -> Node | None:
        """A request has a use for a point of the device. Return its twin, if it has one now."""
        if not self._write_back:
            self._back_up(point)
        if self._backing is not None and point in self._twins:
            self._backing.used(self._twins[point])
        return self._twins.get(point)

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
            return 0  # a model that rebuilds its window after a hit caches none
        tier, before = self.tier, self.tier.slots_held(pool)
        if self.loans is not None and pool == FULL:
            self.loans.reclaim(before - amount)
        while (left := amount - before + tier.slots_held(pool)) > 0:
            size = tier.components[pool].size
            tier.evict(pool, left)  # part of which may have been borrowed
            if tier.components[pool].size == size:
                break
        self.free_backlogs()
        return before - tier.slots_held(pool)

    def free_backlogs(self) -> None:
        """Return what the host's tree has given up to the host's pools."""
        for pool, component in enumerate(self.tier.components):
            if component.backlog:
                self.transfers.free_host_slots(pool, concatenate(component.backlog))
                component.backlog.clear()

    def load(self, point: Node, anchor: Node, working_slot: Slots | None) -> Node | None:
        """Queue a host point's way back to the device, its state also into a request's slot.

        No window slots of the device may be waiting to be freed.
        """
        # A copy on the device would run before the state has arrived there.
        state_copy = None if working_slot is None else (point.state, working_slot)
        locks = ExitStack()
        locks.callback(self.tier.unlock, self.tier.lock(point))
        target = copy_point(
            self.tier,
            point,
            [window.start_for(point.end) for window in self.tier.windows],
            self._device,
            anchor,
            lambda payload: self.transfers.load(payload, locks, state_copy),
            self._pools.bind_window,
        )
        if target is None:
            locks.close()
            return None
        self.transfers.aim_last_load()
        locks.callback(self._device.unlock, target)
        self._expect(target.node, locks)
        self._pair(target.node, point)
        if self.loans is not None and self._lends:
            locks.callback(self.loans.note_doubled, target.node)
        return target.node

    def allocate(self, sizes: dict[int, int]) -> Payload | None:
        """Slots for a point that is coming from a store."""
        return self.transfers.allocate(sizes) if self._make_room(sizes) else None

    def receive(
        self,
        anchor: Node,
        key: Key,
        depth: int,
        kind: Kind,
        payload: Payload,
        arrived: Callable[[], None],
    ) -> Node:
        """Take those slots in, as in `place_point`. Call `arrived` when the point can be loaded."""
        point, locks = place_point(self.tier, anchor, key, depth, kind, payload), ExitStack()
        point.accessed = point.used = self._usage.clock
        # What the host had already may still be on its way from the device.
        locks.callback(arrived)
        locks.callback(self.tier.unlock, self.tier.lock(point))
        self._expect(point, locks)
        self.transfers.after_writes(locks)
        return point

    def _back_up(self, point: Node, attempt: Attempt | None = None) -> None:
        if not point.end or point in self._twins:
            return
        windows = self._device.windows if self.tier.windows else []
        starts = [window.claimed_from[point] for window in windows]
        locks, copying = ExitStack(), False

        def write(payload: Payload) -> Payload | None:
            nonlocal copying
            if not (sizes := payload.sizes()):
                return payload
            copying = True
            return self.transfers.write(payload, locks) if self._make_room(sizes) else None

        anchor = self._host_anchor(point)
        lend = self.loans.lend if self.loans and self._lends else None
        target = copy_point(self._device, point, starts, self.tier, anchor, write, lend=lend)
        if target is not None:
            self._pair(point, target.node)
            if self._backing is not None:
                self._backing.saved(target.node, attempt)
            locks.callback(self.tier.unlock, target)
            if not copying:
                locks.close()
            elif not self._write_back:
                locks.callback(
                    self._device.unlock, self._device.lock(point, window_starts=starts or None)
                )
                self._expect(target.node, locks)

    def _recall(self, lender: Node, borrowers: list[Node]) -> None:
        """The device is giving up KV that the host has borrowed."""
        assert self.loans is not None
        tier, locks = self.tier, ExitStack()
        locks.callback(tier.unlock, tier.lock(borrowers[-1], False, ()))
        pieces = [lender.kv[n.start - lender.start : n.end - lender.start] for n in borrowers]
        payload, arrived = Payload(concatenate(pieces), [None] * len(tier.windows), None), None
        if self._make_room(payload.sizes()):
            arrived = self.transfers.write(payload, locks)
        if arrived is not None and arrived.kv is not None:
            self.loans.repay(borrowers, arrived.kv)
            return
        if self.on_lost is not None:
            self.on_lost(sum(map(len, pieces)))
        self.transfers.finish_writes()  # so that their locks keep nothing below
        locks.close()
        tier.drop_from(borrowers[0])

    def _host_anchor(self, point: Node) -> Node:
        """The deepest node of the host that is known to lie on the way to a device point."""
        while point.end and point not in self._twins:
            point = point.parent
        return self._twins.get(point, self.tier.tree.root)

    def _make_room(self, sizes: dict[int, int]) -> bool:
        """Evict what the host's pools lack, but nothing for a copy that would fail even then."""
        self.free_backlogs()
        shortfall = self.transfers.host_shortfall
        if not all(self._can_evict(pool, shortfall(pool, size)) for pool, size in sizes.items()):
            return False
        for pool, size in sizes.items():
            self.evict(pool, shortfall(pool, size))
        return True

    def _can_evict(self, pool: int, amount: int) -> bool:
        slots = self.tier.evictable(pool)
        if pool == FULL and self.loans is not None:
            slots -= self.tier.tree.borrowed
            if max(slots, 0) < amount:  # locked KV that only the device holds was subtracted twice
                borrowed = (n for n in self.tier.tree.nodes() if isinstance(n.kv, Borrowed))
                slots += sum(len(node.kv) for node in borrowed if is_locked(node))
        return amount <= max(slots, 0)

    def _expect(self, node: Node, locks: ExitStack) -> None:
        self.loading[node] += 1
        locks.callback(self._arrived, node)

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

    def device_dropping(self, _: Tier, point: Node, short: int | None) -> None:
        is_lost = short is not None and not is_released(self._device, point)
        if self._write_back and is_lost:
            self._back_up(point)
        twin = self._twins.get(point)
        if twin is not None:
            self._part(point, twin)
            self.tier.copy_usage(twin, point)
            self.tier.reorder(twin)
        elif is_lost and self.on_lost is not None and not point.children:
            kept = shared_depth(point, self.tier, self._host_anchor(point))
            self.on_lost(point.end - max(kept, point.start))

    def host_dropping(self, _: Tier, twin: Node, __: int | None) -> None:
        if twin in self._originals:
            self._part(self._originals[twin], twin)
