"""What the storage tier counts. Any thread may call this."""

import logging
import threading
from collections import Counter

from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector

from unified_cache.metrics.series import Series, declare

logger = logging.getLogger(__name__)

_DIRECTIONS = "read", "written"
_OPERATIONS = "lookup", "read", "write", "clear"
_ERRORS = "damaged", "failed", "timeout", "skipped"
_SECONDS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30
_WARNINGS = {
    "damaged": "a stored object is damaged or foreign. The next computation repairs it",
    "failed": "a call to the store has failed",
}


class StorageMetrics:
    """It outlasts a store, since a series can be declared only once."""

    def __init__(self, collector: RadixCacheMetricsCollector | None, leads: bool) -> None:
        """Each rank has objects of its own, but only the one that `leads` counts hits."""
        self.totals: Counter[str] = Counter()
        self._leads = leads
        self._lock = threading.Lock()
        self._counters: dict[str, Series] = {}
        self._durations: dict[str, Series] = {}
        if collector is None:
            return
        for name, text, by, values in (
            ("hit_tokens_total", "Cached prompt tokens that came from storage.", "", ["hits"]),
            ("bytes_total", "Bytes moved to or from the store.", "direction", _DIRECTIONS),
            ("errors_total", "Objects, calls and fetches that went wrong.", "kind", _ERRORS),
        ):
            series = declare(collector, f"storage_{name}", text, by, values)
            self._counters.update(zip(values, series, strict=True))
        text = "Time that a worker took for one resume point."
        series = declare(collector, "storage_seconds", text, "operation", _OPERATIONS, _SECONDS)
        self._durations.update(zip(_OPERATIONS, series, strict=True))

    def hit(self, tokens: int) -> None:
        if self._leads:
            self._add("hits", tokens)

    def moved(self, direction: str, size: int) -> None:
        self._add(direction, size)

    def error(self, kind: str, detail: str = "") -> None:
        count = self._add(kind, 1)
        if kind in _WARNINGS and count.bit_count() == 1:  # ever more seldom
            message = f"{_WARNINGS[kind]} ({count} so far). {detail}"
            logger.warning("unified-cache: %s", message.strip())

    def took(self, operation: str, seconds: float) -> None:
        if self._durations:
            self._durations[operation].observe(seconds)

    def _add(self, name: str, amount: int) -> int:
        if self._counters:
            self._counters[name].inc(amount)
        with self._lock:
            self.totals[name] += amount
            return self.totals[name]
