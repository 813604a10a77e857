"""The cache's series on /metrics.

A call to Prometheus takes as long as a tenth of a short request's whole way through the cache. So
the scheduler only counts and queues, and a thread passes the sums on a few times a second.
"""

import threading
import weakref
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import NamedTuple, TypeVar

from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector

from unified_cache.adapter.monitoring.series import POOLS, Series, declare
from unified_cache.adapter.monitoring.tenant_series import TenantSeries
from unified_cache.adapter.monitoring.tenants import Tenants
from unified_cache.core.counters import HINT_OUTCOMES
from unified_cache.core.misses import REASONS
from unified_cache.core.node import Node
from unified_cache.core.slots import FULL, WINDOW
from unified_cache.core.tier import Tier
from unified_cache.core.usage import Usage

T = TypeVar("T")

_AGE_BUCKETS = 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 86400
_PERIOD_SECONDS = 0.25
_MOST_MOMENTS = 4096
_AGE_PRECISION = 1 / 64


class Counts(NamedTuple):
    """Since the server started."""

    hits: int
    misses: Sequence[int]
    pruned: int
    no_room: int
    declined: int
    hints: Sequence[int]


class Metrics:
    """Without `counts` it only passes on SGLang's own eviction series, which every rank has."""

    def __init__(
        self,
        collector: RadixCacheMetricsCollector,
        counts: Callable[[], Counts] | None,
        tenants: Tenants,
    ) -> None:
        self.evictions: deque[tuple[int, float]] = deque()
        """The FULL tokens and the seconds of each eviction that is yet to be published."""
        self._collector = collector
        self._counts = counts
        self._victims: deque[tuple[int, int]] = deque()
        self._usage: Usage | None = None
        self._calendar = _Calendar()
        self._lock = threading.RLock()
        self._durations = collector.eviction_duration_seconds.labels(**collector.labels)
        self.tenants = None if counts is None else TenantSeries(collector, tenants)
        if counts is not None:
            self._declare()
        name, reference = "unified-cache-metrics", weakref.ref(self)
        threading.Thread(target=_keep_publishing, args=[reference], name=name, daemon=True).start()

    def _declare(self) -> None:
        # In the order of `Counts`.
        counters = (
            ("hit_tokens_total", "Prompt tokens that were cached.", "", [""]),
            ("miss_tokens_total", "Prompt tokens that were not cached.", "reason", REASONS),
            ("pruned_tokens_total", "KV freed because it led to no resume point.", "", [""]),
            (
                "skipped_checkpoints_total",
                "Checkpoints not taken.",
                "cause",
                ["no_room", "declined"],
            ),
            ("hints_total", "What became of the actions in kv_hints.", "outcome", HINT_OUTCOMES),
        )
        self._counters = [child for row in counters for child in declare(self._collector, *row)]
        self._published = [0] * len(self._counters)
        self._ages = declare(
            self._collector,
            "eviction_age_seconds",
            "Time from a resume point's last use to its eviction, by the pool that was short.",
            "pool",
            POOLS,
            _AGE_BUCKETS,
        )

    def watch(self, device: Tier, usage: Usage) -> None:
        with self._lock:
            self.publish()
            self._usage, self._calendar = usage, _Calendar()
        if self._counts is not None:
            device.on_drop.append(self._note_victim)

    def _note_victim(self, node: Node, short: int | None) -> None:
        if short is not None:
            self._victims.append((short, node.accessed if short == FULL else node.used))

    def publish_counts(self) -> None:
        if self._counts is None or self.tenants is None:
            return
        with self._lock:
            hits, misses, *upkeep, hints = self._counts()
            for number, total in enumerate((hits, *misses, *upkeep, *hints)):
                if total > self._published[number]:
                    self._counters[number].inc(total - self._published[number])
                    self._published[number] = total
            self.tenants.publish_counts()

    def publish(self) -> None:
        with self._lock:
            self.publish_counts()
            if evictions := _drain(self.evictions):
                tokens, seconds = zip(*evictions, strict=True)
                self._collector.increment_eviction_num_tokens(sum(tokens))
                _observe(self._durations, seconds)
            if self._usage is None or self.tenants is None:
                return
            self.tenants.publish_bytes()
            victims, now = _drain(self._victims), monotonic()
            self._calendar.note(self._usage.clock, now)
            ages: dict[int, list[float]] = {}
            for pool, clock in victims:
                ages.setdefault(min(pool, WINDOW), []).append(now - self._calendar.time_of(clock))
            for pool, values in ages.items():
                _observe(self._ages[pool], values)


class _Calendar:
    """When the cache's logical clock passed each value, which spares every node a wall time."""

    def __init__(self) -> None:
        self._moments: list[tuple[int, float]] = []

    def note(self, clock: int, now: float) -> None:
        if not self._moments or clock > self._moments[-1][0]:
            self._moments.append((clock, now))
        if len(self._moments) > _MOST_MOMENTS:
            kept = [self._moments.pop()]
            for moment in reversed(self._moments):
                if kept[-1][1] - moment[1] > (now - moment[1]) * _AGE_PRECISION:
                    kept.append(moment)
            self._moments = kept[::-1]

    def time_of(self, clock: int) -> float:
        return self._moments[bisect_left(self._moments, (clock,), hi=len(self._moments) - 1)][1]


def _keep_publishing(reference: "weakref.ref[Metrics]") -> None:
    while (metrics := reference()) is not None:
        metrics.publish()
        del metrics
        sleep(_PERIOD_SECONDS)


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


def _observe(histogram: Series, values: Sequence[float]) -> None:
    """Prometheus has no public way to observe many values for the price of one."""
    if not all(hasattr(histogram, name) for name in ("_upper_bounds", "_buckets", "_sum")):
        for value in values:
            histogram.observe(value)
        return
    histogram._sum.inc(sum(values))
    for bucket, count in Counter(bisect_left(histogram._upper_bounds, v) for v in values).items():
        histogram._buckets[bucket].inc(count)
