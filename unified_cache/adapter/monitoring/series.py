"""Declares series beside those of SGLang's collector, with its classes and its labels."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector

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
    from prometheus_client import Gauge  # not before SGLang has chosen its folder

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
