"""What the cache is made of. Each part of SGLang's large interface is a subclass of this."""

from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.policies.base import Policy
from unified_cache.core.tier import Shape, Tier
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


class Parts(BasePrefixCache):
    monitor: Monitor
    _shape: Shape
    _pools: Pools
    _snapshots: Snapshots
    # A flush replaces the rest.
    _policy: Policy
    _tier: Tier
    _usage: Usage
    _host: HostTier | None = None


def visit_of(req: Any) -> Visit:
    # Kept on the request, since nothing tells us when one is dropped from the queue.
    visit = getattr(req, "unified_cache_visit", None)
    if visit is None:
        visit = req.unified_cache_visit = Visit(req.priority or 0)
    return visit
