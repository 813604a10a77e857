"""Builds the cache for one scheduler, or says why it cannot."""

from typing import Protocol

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, default_radix_cache_factory
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as StockCache
from sglang.srt.runtime_context import get_disagg, publish_role

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.refusals import Refusal, check_launch
from unified_cache.adapter.sizing.hooks import chosen
from unified_cache.adapter.sizing.report import report


class CacheClass(Protocol):
    """One release's `UnifiedRadixCache`."""

    def refusals(self, context: TreeCacheBuildContext, /) -> list[Refusal]: ...

    def from_context(self, context: TreeCacheBuildContext, /) -> Cache: ...


def build(cache_class: CacheClass, context: TreeCacheBuildContext) -> BasePrefixCache:
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    check_launch(context, cache_class.refusals(context))
    # SGLang reserves host pins, streaming sessions and tlru for instances of its own class.
    StockCache.register(cache_class)
    cache = cache_class.from_context(context)
    backs_up_retractions = get_disagg().disaggregation_decode_retraction_backup == "host_pool"
    if context.enable_hierarchical_cache or backs_up_retractions:
        cache.init_hicache(context.server_args, context.params)
        counter = cache.cache_controller.layer_done_counter
        context.tp_worker.register_hicache_layer_transfer_counter(counter)
    if (context.is_hybrid_swa or context.is_hybrid_ssm) and publish_role() == "scheduler":
        report(chosen(), cache.monitor.leads)
    return cache
