"""The one place where the cache frees the device's slots. These readers must be done first:

- A forward pass. It runs before anything that could be given the slot, so it needs no waiting for.
- A copy to the host. Under write-through it has a lock. Under write-back it is guarded here.
- A transfer to a decode server. It reads what its request has locked, and the request's
  duplicates, which wait here until the request ends.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools, concatenate, own_copy
from unified_cache.engine.request import Req, Row
from unified_cache.engine.role import Role
from unified_cache.host.tier import HostTier


class Duplicates(NamedTuple):
    """A request's slots for tokens that the tree has already."""

    start: int
    """The position of the first."""
    kv: Tensor
    windows: dict[int, Tensor]
    """For each window that has any, the FULL slots that name them."""


# Once the pools have been full, up to this many slots of each wait for the next eviction. They
# count as evictable. In separate pools they go before any point does, so waiting changes no hit.
_MOST_WAITING = 1 << 15
_MOST_SPARE_STATES = 16


class Reclaimer:
    def __init__(self, *, device: Tier, host: HostTier | None, pools: Pools, role: Role) -> None:
        self.device, self.host, self.pools = device, host, pools
        self.in_transit: dict[Req, list[Duplicates]] = {}
        """Duplicates that a decode server may still be reading."""
        self.in_transit_sizes: Counter[int] = Counter()
        """For each pool. SGLang is told that these slots are protected."""
        tiers = [device] if host is None else [device, host.tier]
        self._backlogs = [component.backlog for tier in tiers for component in tier.components]
        self._is_prefill = role is Role.PREFILL
        self._keeps_duplicates = False
        # Frees can wait only where the scheduler counts them as evictable, and evicts before it
        # allocates. A decode server may not evict for windows. For shared memory, see
        # `keep_spares`.
        counts_windows = bool(device.windows) and device.shape.needs_windows
        self._scheduler_evicts = role in (Role.STANDALONE, Role.PREFILL)
        self._can_wait = counts_windows and self._scheduler_evicts and not pools.shares_memory()

    # Into the backlogs

    def give_up_duplicates(self, duplicates: Duplicates, req: Req | None) -> None:
        if self._keeps_duplicates and req is not None:
            self._keep_in_transit(req, duplicates)
            return
        start, kv, windows = duplicates
        if self._is_prefill and req is not None:
            # Window slots need not wait: only the last chunk's transfer reads them, and the request
            # takes no checkpoint while that is under way.
            sent = self.pools.sent(req)
            if sent and sent.start < start + len(kv) and sent.stop > start:
                self._keep_in_transit(req, Duplicates(start, kv[: sent.stop - start], {}))
                kv = kv[sent.stop - start :]
        self._add(kv, windows)

    def give_up_window(self, window: int, partners: Tensor) -> None:
        """`partners` may be a view of a row."""
        self.device.windows[window].backlog.add(own_copy(partners), partners.numel())

    def give_up_state(self, slot: Tensor) -> None:
        self.device.states.backlog.add(slot, 1)

    def give_up_row(self, kv: Row, ranges: list[tuple[int, int]]) -> None:
        """Add the end of a row to the backlogs if they are in use, or else free it now."""
        device, pools = self.device, self.pools
        if not (device.backlog.slack or (device.windows and device.windows[0].backlog)):
            pools.free_row(kv, ranges)
        elif len(ranges) != 1 or pools.window_floor(kv) > ranges[0][0]:
            self.free_all()  # waiting window slots may be named by this row
            pools.free_row(kv, ranges)
        elif (start := ranges[0][0]) < (end := ranges[0][1]):
            slots = pools.whole_pages(kv, start, end)
            count = slots.numel()
            device.backlog.add(slots, count)
            for number, window in enumerate(device.windows):
                if (dead := kv.get_evicted_seqlen(pools.window_names[number]) - start) <= 0:
                    window.backlog.add(slots, count)
                elif start + dead < end:
                    window.backlog.add(slots[dead:], count - dead)

    def _add(self, kv: Tensor, windows: dict[int, Tensor]) -> None:
        for number, partners in windows.items():
            self.device.windows[number].backlog.add(partners, partners.numel())
        if count := kv.numel():
            self.device.backlog.add(kv, count)

    # Transfers to a decode server

    @contextmanager
    def keeping_duplicates(self) -> Iterator[None]:
        """Keep all duplicates until their request ends, since it may have been sent already."""
        before, self._keeps_duplicates = self._keeps_duplicates, True
        try:
            yield
        finally:
            self._keeps_duplicates = before

    def transfer_ended(self, req: Req) -> None:
        for duplicates in self.in_transit.pop(req, ()):
            self.in_transit_sizes.subtract(_sizes(duplicates))
            self._add(duplicates.kv, duplicates.windows)

    def _keep_in_transit(self, req: Req, duplicates: Duplicates) -> None:
        self.in_transit.setdefault(req, []).append(duplicates)
        self.in_transit_sizes.update(_sizes(duplicates))

    # Back to the pools

    def let_frees_wait(self) -> None:
        """The pools are full, so other frees can go with the next eviction."""
        device = self.device
        if self._can_wait and not device.backlog.slack:
            device.backlog.slack = _MOST_WAITING
            for window in device.windows:
                window.backlog.slack = _MOST_WAITING

    def keep_spares(self, spare: int) -> None:
        """Shared memory is full. To free a state there and take another moves pages about, so a
        few evicted states stay in the backlog, for the next checkpoints to reuse. And a free of KV
        copies the whole free list, so a request's leftovers go with the next eviction. Each may
        take `spare` bytes.
        """
        device = self.device
        states, cost = device.states.backlog, device.shape.slot_bytes
        if self._scheduler_evicts and cost[STATE]:
            states.slack = min(spare // cost[STATE], _MOST_SPARE_STATES)
            states.is_due = states.size > states.slack
            device.backlog.slack = min(spare // cost[FULL], _MOST_WAITING)
        self.free_due()

    def take_spare_state(self) -> Tensor | None:
        spares = self.device.states.backlog
        if not (spares and spares.slack):
            return None
        if self.host is not None:
            self.host.transfers.guard_write_backs()
        return spares.take_one()

    def has_any_to_free(self) -> bool:
        """Spare states do not count, since an eviction leaves them."""
        is_over = (backlog.size > backlog.slack for backlog in self._backlogs)
        return bool(self.device.backlog) or any(is_over)

    def free_due(self, keep: int | None = None) -> None:
        """This ends every call from SGLang that can give something up.

        From now on, `keep` FULL slots of the backlog may wait for a later eviction.
        """
        device = self.device
        if keep is not None and self._scheduler_evicts:
            device.backlog.keep(keep)
        is_idle = not device.tree.locked  # an idle cache keeps only what it can serve
        for backlog in self._backlogs:  # SGLang makes some of these calls at every step
            if backlog.is_due or (is_idle and backlog):
                self._free(everything=is_idle or device.backlog.is_due, spares_too=is_idle)
                return

    def free_all(self) -> None:
        self._free(everything=True, spares_too=True)

    def _free(self, everything: bool, spares_too: bool) -> None:
        """One call for each pool."""
        device, pools = self.device, self.pools
        if self.host is not None:
            self.host.transfers.guard_write_backs()
            self.host.free_backlogs()
        # Windows first: they are named by their FULL partners.
        for number, window in enumerate(device.windows):
            if window.backlog and (everything or window.backlog.is_due):
                pools.free_window(number, concatenate(window.backlog))
                window.backlog.clear()
        if everything and (backlog := device.backlog):
            slots, kept = concatenate(backlog), 0 if spares_too else backlog.kept
            backlog.clear()
            if len(slots) > kept:
                pools.free_kv(slots[kept:] if kept else slots)
            if kept:
                backlog.add(slots[:kept], kept)
                backlog.keep(kept)
        if (states := device.states.backlog) and (spares_too or states.is_due):
            spares = [states.take_one() for _ in range(0 if spares_too else states.slack)]
            pools.free_states(concatenate(states))
            states.clear()
            for slot in spares:
                states.add(slot, 1)

    def free_request_states(self, req: Req, keep: int | None = None) -> None:
        """The working and tracking slots, but for the tracking slot `keep`."""
        self.pools.free_request_states(req, keep)

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        self.free_all()  # `target` may still name window slots that wait
        self.pools.move_window(window, source, target)


def _sizes(duplicates: Duplicates) -> dict[int, int]:
    windows = {WINDOW + number: slots.numel() for number, slots in duplicates.windows.items()}
    return {FULL: duplicates.kv.numel(), **windows}
