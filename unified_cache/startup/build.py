"""Builds the cache for one scheduler, or says why it cannot."""

import logging
from collections.abc import Callable
from typing import Protocol

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, default_radix_cache_factory
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as StockCache
from sglang.srt.runtime_context import publish_role

from unified_cache.cache.api import Cache
from unified_cache.engine.model import Model
from unified_cache.engine.objects import SglangObject
from unified_cache.engine.retraction import backs_up_to_host
from unified_cache.metrics import server_info
from unified_cache.settings import StartupError
from unified_cache.sizing.budget import slot_bytes_of
from unified_cache.sizing.choice import chosen
from unified_cache.sizing.report import report
from unified_cache.startup.refusals import Refusal, idle_switches, reasons_to_refuse

logger = logging.getLogger(__name__)


class CacheClass(Protocol):
    """One release's `UnifiedRadixCache`."""

    def refusals(self, model: Model, /) -> list[Refusal]: ...

    def from_context(self, context: TreeCacheBuildContext, /) -> Cache: ...


def build(cache_class: CacheClass, context: TreeCacheBuildContext) -> BasePrefixCache:
    all_window = context.is_hybrid_swa and context.full_tokens_per_layer == 0
    model = Model(context.model_config, context.is_hybrid_ssm, all_window)
    if reasons := reasons_to_refuse(model, cache_class.refusals, context.disable_radix_cache):
        raise StartupError(" ".join(reasons))
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    for warning in idle_switches():
        logger.warning("unified-cache: %s", warning)
    # SGLang reserves host pins, streaming sessions and tlru for instances of its own class.
    StockCache.register(cache_class)
    cache = cache_class.from_context(context)
    if context.enable_hierarchical_cache or backs_up_to_host():
        cache.init_hicache(context.server_args, context.params)
        counter = cache.cache_controller.layer_done_counter
        context.tp_worker.register_hicache_layer_transfer_counter(counter)
    if (context.is_hybrid_swa or context.is_hybrid_ssm) and publish_role() == "scheduler":
        report(chosen(), cache.monitor.leads)
    if publish_role() == "scheduler":
        server_info.publish(context)
        _price_slots(cache, context)
    return cache


def _price_slots(cache: Cache, context: TreeCacheBuildContext) -> None:
    """Tell the tenants' gauge what a slot of each pool takes."""
    metrics, pools = cache.monitor.metrics, cache.pools
    if metrics is None or metrics.tenants is None:
        return
    try:
        kv, window, state = slot_bytes_of(context.tp_worker.model_runner.kv_cache_configurator)
    except Exception as error:
        logger.warning("unified-cache: /metrics will lack the tenants' bytes (%r).", error)
        return
    own = window if pools.all_window else kv, state, *[window] * len(pools.windows)
    metrics.tenants.slot_bytes = pools.slot_bytes() or own


def forget_trial_prefills(profile: Callable[..., bool], sizer: SglangObject) -> bool:
    """A hook. Under --enable-dynamic-chunking, only the first pipeline stage admits SGLang's trial
    prefills. They leave no slot behind, but the policy has counted them, and would evict unlike the
    other stages.
    """
    is_fitted = profile(sizer)
    sizer.tree_cache.reset()
    return is_fitted
