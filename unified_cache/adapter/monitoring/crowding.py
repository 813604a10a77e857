"""Notices requests that wait because of the room that we chose. It steers nothing."""

from time import perf_counter
from typing import Self

from sglang.srt.runtime_context import get_schedule

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.sizing.choice import Choice, Split
from unified_cache.core.slots import WINDOW
from unified_cache.core.tier import Tier


class Crowding:
    """A request has waited for room if it was queued when another ended, and then took the last."""

    def __init__(self, pools: Pools, ours: Split, stock: Split, prefill_tokens: int) -> None:
        self.ours, self.stock = ours, stock
        self.peak = 1
        """The most requests that have run at once."""
        self._pools = pools
        self._prefill_tokens = prefill_tokens
        self._last_release = 0.0
        self._admitted = self._waited = 0

    @classmethod
    def of(cls, pools: Pools, choice: Choice) -> Self | None:
        """None unless the limit is ours, and lower than SGLang's own."""
        ours, stock, needs = choice.ours, choice.stock, choice.needs
        if ours is None or stock is None or ours.room >= stock.room:
            return None
        if get_schedule().max_running_requests is not None:
            return None
        return cls(pools, ours, stock, needs.prefill_tokens if needs else 0)

    def released(self) -> None:
        self._last_release = perf_counter()

    def admitted(self, req: Req, device: Tier) -> None:
        free_rows = self._pools.rows.available_size()
        self.peak = max(self.peak, self.ours.rows - free_rows)
        self._admitted += 1
        if req.time_stats.wait_queue_entry_time < self._last_release:
            if self.ours.rows < self.stock.rows and not free_rows:
                self._waited += 1
            elif device.windows:
                room = self._pools.available_window_slots() + device.evictable(WINDOW)
                self._waited += room < self._prefill_tokens

    def take_share(self) -> float:
        """Of the requests since the last call."""
        share = self._waited / max(self._admitted, 1)
        self._admitted = self._waited = 0
        return share
