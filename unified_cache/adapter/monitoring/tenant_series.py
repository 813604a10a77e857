"""The tenants' series on /metrics. Each appears with its tenant's first request."""

from collections.abc import Sequence

from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector

from unified_cache.adapter.monitoring.series import POOLS, Series, counter, gauge
from unified_cache.adapter.monitoring.tenants import Tenants
from unified_cache.core.misses import REASONS
from unified_cache.core.slots import WINDOW

_TIERS = "device", "host"


class TenantSeries:
    def __init__(self, collector: RadixCacheMetricsCollector, tenants: Tenants) -> None:
        self.slot_bytes: Sequence[int] = ()
        """Of each pool, on this rank. Without them there is no gauge of bytes."""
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
