"""Tells the operator which pool is too small."""

import logging
from collections.abc import Sequence
from time import monotonic

from sglang.srt.runtime_context import get_memory, get_schedule

from unified_cache.core.misses import short_pool
from unified_cache.core.slots import FULL, STATE, WINDOW

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 600
_POOL_NAMES = {FULL: "KV", STATE: "mamba state", WINDOW: "sliding-window"}


class Advice:
    def __init__(self, has_windows: bool, has_state: bool) -> None:
        self._has_windows = has_windows
        self._has_state = has_state
        self._quiet_until = 0.0
        self._since = monotonic()
        self._before: Sequence[int] = ()

    def consider(self, misses: Sequence[int], hits: int) -> None:
        """Given the totals so far, judge what the last minutes have added to them."""
        now, totals = monotonic(), [*misses, hits]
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

    def _remedy(self, pool: int) -> str:
        capped = get_schedule().max_total_tokens is not None
        more_memory = "Raise --max-total-tokens" if capped else "Raise --mem-fraction-static"
        if get_memory().enable_unified_memory:  # the pools trade by themselves
            return more_memory
        # Given a number of states, SGLang ignores --mamba-full-memory-ratio.
        flags = {STATE: "--max-mamba-cache-size", WINDOW: "--swa-full-tokens-ratio"}
        if pool != FULL:
            return f"Raise {flags[pool]}"
        others = [flags[WINDOW]] * self._has_windows
        others += [flags[STATE]] * self._has_state
        if capped or not others:
            return more_memory
        return f"{more_memory}, or lower {' or '.join(others)}"
