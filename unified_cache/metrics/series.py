"""The cache's series on /metrics.

A call to Prometheus takes as long as a tenth of a short request's whole way through the cache. So
the scheduler only counts and queues, and a thread passes the sums on a few times a second.
"""

import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector

from unified_cache.core.counters import HINT_OUTCOMES
from unified_cache.core.history.misses import REASONS
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.slots import WINDOW
from unified_cache.metrics.holds import CAUSES, Holds
from unified_cache.metrics.tenants import Tenants

Series: TypeAlias = Any
"""A counter, gauge or histogram, or a family of them. An operator may choose their classes."""

POOLS = "kv", "state", "window"
_PREFIX = "sglang:unified_cache_"


def declare(
    collector: RadixCacheMetricsCollector,
    name: str,
    text: str,
    by: str,
    values: Sequence[str],
    buckets: Sequence[float] = (),
) -> list[Series]:
    """A counter, or with `buckets` a histogram: one series for each value of the label `by`."""
    more = [by] if by else []
    if buckets:
        histogram = type(collector.eviction_duration_seconds)
        family = _family(histogram, collector, name, text, more, buckets=buckets)
    else:
        family = counter(collector, name, text, *more)
    return [family.labels(**collector.labels | dict.fromkeys(more, value)) for value in values]


def counter(collector: RadixCacheMetricsCollector, name: str, text: str, *by: str) -> Series:
    return _family(type(collector.eviction_num_tokens), collector, name, text, by)


def gauge(collector: RadixCacheMetricsCollector, name: str, text: str, *by: str) -> Series:
    """Replicas that have the same labels are summed."""
    from prometheus_client import Gauge  # only after SGLang has set PROMETHEUS_MULTIPROC_DIR

    kind = getattr(collector, "_gauge_cls", None) or Gauge
    return _family(kind, collector, name, text, by, multiprocess_mode="livesum")


def _family(
    kind: type,
    collector: RadixCacheMetricsCollector,
    name: str,
    text: str,
    by: Sequence[str],
    **options: object,
) -> Series:
    # An operator's own label of the same name stays on every other series.
    names = [*dict.fromkeys([*collector.labels, *by])]
    return kind(name=_PREFIX + name, documentation=text, labelnames=names, **options)


_TIERS = "device", "host"


class TenantSeries:
    def __init__(self, collector: RadixCacheMetricsCollector, tenants: Tenants) -> None:
        self.slot_bytes: Sequence[int] = ()
        """What a slot of each pool takes on this rank. While empty, no bytes are published."""
        self._tenants = tenants
        self._labels = collector.labels
        text = "Prompt tokens that were cached, by tenant."
        self._hits = counter(collector, "tenant_hit_tokens_total", text, "tenant")
        text = "Prompt tokens that were not cached, by tenant."
        self._misses = counter(collector, "tenant_miss_tokens_total", text, "tenant", "reason")
        text = "What the cache holds for a tenant, on one rank of each replica."
        self._resident = gauge(collector, "tenant_resident_bytes", text, "tenant", "tier", "pool")
        self._counters: dict[str, tuple[list[Series], list[int]]] = {}
        self._slots: dict[tuple[str, str], list[int]] = {}

    def publish_counts(self) -> None:
        for label, totals in list(self._tenants.tokens.items()):
            counters, published = self._counters.get(label) or self._declare(label)
            if totals is not published:
                for series, total, before in zip(counters, totals, published, strict=True):
                    if total > before:
                        series.inc(total - before)
                self._counters[label] = counters, totals

    def publish_bytes(self) -> None:
        for tier, by_label in zip(_TIERS, self._tenants.slots(), strict=False):
            for label, slots in by_label.items():
                if self.slot_bytes and slots != self._slots.get((tier, label)):
                    self._slots[tier, label] = slots
                    self._set(tier, label, slots)

    def _declare(self, label: str) -> tuple[list[Series], list[int]]:
        labels = {**self._labels, "tenant": label}
        misses = [self._misses.labels(**labels | {"reason": reason}) for reason in REASONS]
        return [self._hits.labels(**labels), *misses], [0] * (1 + len(misses))

    def _set(self, tier: str, label: str, slots: list[int]) -> None:
        sizes: dict[str, int] = {}
        for pool, (count, size) in enumerate(zip(slots, self.slot_bytes, strict=False)):
            if size:
                name = POOLS[min(pool, WINDOW)]
                sizes[name] = sizes.get(name, 0) + count * size
        for name, size in sizes.items():
            labels = self._labels | {"tenant": label, "tier": tier, "pool": name}
            self._resident.labels(**labels).set(size)


T = TypeVar("T")

_AGE_BUCKETS = 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 86400
_HOLD_BUCKETS = 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800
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
        holds: Holds,
    ) -> None:
        self.evictions: deque[tuple[int, float]] = deque()
        """The FULL tokens and the seconds of each eviction that is yet to be published."""
        self.victims: deque[tuple[int, int]] = deque()
        """Likewise for each evicted point: the pool that was short, and its last use."""
        self._collector = collector
        self._counts = counts
        self._holds = holds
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
        text = "Time for which a request was held back in the queue, by what it waited for."
        self._waits = declare(self._collector, "hold_seconds", text, "cause", CAUSES, _HOLD_BUCKETS)
        text = "Requests that are being held back until there is room."
        self._held = gauge(self._collector, "held_requests", text).labels(**self._collector.labels)
        self._published_held = 0

    def watch(self, usage: Usage) -> None:
        """A flush has restarted the cache's logical clock."""
        with self._lock:
            self.publish()
            self._usage, self._calendar = usage, _Calendar()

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
            for cause, seconds in _drain(self._holds.ended):
                self._waits[cause].observe(seconds)
            if (held := self._holds.in_line) != self._published_held:
                self._held.set(held)
                self._published_held = held

    def publish(self) -> None:
        with self._lock:
            self.publish_counts()
            if evictions := _drain(self.evictions):
                tokens, seconds = zip(*evictions, strict=True)
                self._collector.increment_eviction_num_tokens(sum(tokens))
                for duration in seconds:
                    self._durations.observe(duration)
            if self._usage is None or self.tenants is None:
                return
            self.tenants.publish_bytes()
            victims, now = _drain(self.victims), monotonic()
            self._calendar.note(self._usage.clock, now)
            for pool, clock in victims:
                self._ages[min(pool, WINDOW)].observe(now - self._calendar.time_of(clock))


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
