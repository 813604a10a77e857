"""Tells the operator which pool is too small, and what to type."""

import logging
from collections.abc import Sequence
from time import monotonic, perf_counter
from typing import Self

from sglang.srt.runtime_context import get_memory, get_parallel, get_schedule

from unified_cache.core.history.misses import short_pool
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req
from unified_cache.sizing.choice import Choice
from unified_cache.sizing.rule import ServerPools, wanted_sizes


class Crowding:
    """Notices requests that wait because of the sizes that we chose. One has, if it was queued when
    another ended, and then took the last free row or window.
    """

    def __init__(
        self, pools: Pools, ours: ServerPools, stock: ServerPools, prefill_tokens: int
    ) -> None:
        self.ours, self.stock = ours, stock
        self.peak = 1
        """The most requests that have run at once."""
        self._pools = pools
        self._prefill_tokens = prefill_tokens
        self._last_end = 0.0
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

    def ended(self) -> None:
        self._last_end = perf_counter()

    def admitted(self, req: Req, device: Tier) -> None:
        free_rows = self._pools.rows.available_size()
        self.peak = max(self.peak, self.ours.rows - free_rows)
        self._admitted += 1
        if req.time_stats.wait_queue_entry_time < self._last_end:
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


logger = logging.getLogger(__name__)

_QUIET_SECONDS = 600
_POOL_NAMES = {FULL: "KV", STATE: "mamba state", WINDOW: "sliding-window"}
_NOTABLE_WAITS = 1 / 8
_NOTABLE_GAIN = 1.05


class Advice:
    def __init__(self, pools: Pools, choice: Choice | None) -> None:
        self._pools = pools
        self._choice = choice or Choice()
        self.crowding = Crowding.of(pools, self._choice)
        self._quiet_until = self._crowding_quiet_until = 0.0
        self._since = monotonic()
        self._before: Sequence[int] = ()

    def consider(self, misses: Sequence[int], hits: int) -> None:
        """Given the totals so far, judge what the last minutes have added to them."""
        now, totals = monotonic(), [*misses, hits]
        if self.crowding is not None:
            self._consider_waits(self.crowding, now)
        if now < self._quiet_until:
            return
        before = self._before or [0] * len(totals)
        recent = [total - earlier for total, earlier in zip(totals, before, strict=True)]
        pool = short_pool(recent, sum(recent))
        if pool is not None:
            self._quiet_until = now + _QUIET_SECONDS
            logger.warning(
                "unified-cache: %.0f%% of recent prompt tokens were computed again because the %s"
                " pool was full. %s. `unified-cache plan` can size the pools.",
                100 * recent[pool] / sum(recent),
                _POOL_NAMES[pool],
                self._remedy(pool),
            )
        if pool is not None or now - self._since > _QUIET_SECONDS:
            self._before, self._since = totals, now

    def _consider_waits(self, crowding: Crowding, now: float) -> None:
        share, room = crowding.take_share(), crowding.ours.room
        if share >= _NOTABLE_WAITS and now >= self._crowding_quiet_until:
            self._crowding_quiet_until = now + _QUIET_SECONDS
            logger.warning(
                "unified-cache: %.0f%% of recent requests waited because the pools were sized for"
                " %d running requests. To run more, at some cost in hits, set"
                " --max-running-requests %d.",
                100 * share,
                room,
                _as_flag(min(2 * max(room, crowding.peak), crowding.stock.room)),
            )

    def _remedy(self, pool: int) -> str:
        schedule, memory = get_schedule(), _more_memory()
        ratio = schedule.swa_full_tokens_ratio
        if get_memory().enable_unified_memory:  # the pools trade by themselves
            return memory
        if pool == WINDOW:
            return (
                f"Raise --swa-full-tokens-ratio to {min(2 * ratio, 1):.2g}" if ratio < 1 else memory
            )
        # Given a number of states, SGLang ignores --mamba-full-memory-ratio.
        states = self._pools.state_pool().size if self._pools.has_state else 0
        if pool == STATE:  # twice the ratio to KV, which always fits
            ratio = schedule.mamba_full_memory_ratio
            more = int(states * (2 + 2 * ratio) / (1 + 2 * ratio)) + 1
            return f"Raise --max-mamba-cache-size to {_as_flag(more)}"
        if self._choice.ratios:
            return memory + self._smaller_batch()
        others = [f"--swa-full-tokens-ratio to {ratio / 2:.2g}"] * bool(self._pools.windows)
        others += [f"--max-mamba-cache-size to {_as_flag(states - states // 3)}"] * bool(states)
        if schedule.max_total_tokens is not None or not others:
            return memory
        return f"{memory}, or lower {' or '.join(others)}"

    def _smaller_batch(self) -> str:
        """If we have left room for far more running requests than there have been."""
        crowding, needs = self.crowding, self._choice.needs
        if crowding is None or needs is None:
            return ""
        limit = 2 * crowding.peak
        tokens = wanted_sizes(needs, crowding.stock, limit).tokens
        if limit >= crowding.ours.room or tokens < crowding.ours.sizes.tokens * _NOTABLE_GAIN:
            return ""
        return f", or set --max-running-requests {_as_flag(limit)} to leave more of it for KV"


def _more_memory() -> str:
    schedule = get_schedule()
    if schedule.max_total_tokens is not None:
        return f"Raise --max-total-tokens to {2 * schedule.max_total_tokens}"
    fraction = schedule.mem_fraction_static
    value = "" if fraction is None else f" to {fraction + (1 - fraction) / 4:.3g}"
    return f"Raise --mem-fraction-static{value} if the GPU has room"


def _as_flag(count: int) -> int:
    """SGLang divides such a flag between the replicas of DP attention."""
    return count * get_parallel().attn_dp_size
