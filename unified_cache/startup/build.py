"""Builds the cache for one scheduler, or says why it cannot."""

import logging
from collections.abc import Hashable
from typing import Protocol

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, default_radix_cache_factory
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as StockCache
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_disagg, get_schedule, publish_role

from unified_cache.cache.api import Cache
from unified_cache.engine.hooks import require_hook
from unified_cache.engine.model import Model
from unified_cache.engine.retraction import reasons_against_retraction
from unified_cache.metrics import explanation, server_info
from unified_cache.settings import StartupError, explains
from unified_cache.sizing.budget import slot_bytes_of
from unified_cache.sizing.choice import chosen
from unified_cache.sizing.report import report
from unified_cache.startup.refusals import (
    Refusal,
    idle_switches,
    reasons_to_refuse,
    reasons_without_a_cache,
)

logger = logging.getLogger(__name__)


class CacheClass(Hashable, Protocol):
    """One release's `UnifiedRadixCache`."""

    hooks_all_tokenizers: bool
    """Whether SGLang loads plugins in each of several tokenizer workers."""

    def refusals(self, model: Model, /) -> list[Refusal]: ...

    def from_context(self, context: TreeCacheBuildContext, /) -> Cache: ...


def build(cache_class: CacheClass, context: TreeCacheBuildContext) -> BasePrefixCache:
    model = _describe_model(context)
    if context.disable_radix_cache:
        reasons = reasons_without_a_cache(model)
    else:
        reasons = reasons_to_refuse(model, cache_class.refusals(model))
    if reasons := reasons + reasons_against_retraction(context.model_config):
        raise StartupError(" ".join(reasons))
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    for warning in idle_switches():
        logger.warning("unified-cache: %s", warning)
    # SGLang reserves host pins, streaming sessions and tlru for instances of its own class.
    StockCache.register(cache_class)
    cache = cache_class.from_context(context)
    backs_up_retractions = get_disagg().disaggregation_decode_retraction_backup == "host_pool"
    if context.enable_hierarchical_cache or backs_up_retractions:
        cache.init_hicache(context.server_args, context.params)
        counter = cache.cache_controller.layer_done_counter
        context.tp_worker.register_hicache_layer_transfer_counter(counter)
    if get_schedule().enable_dynamic_chunking:
        forget_trial_prefills()
    if (context.is_hybrid_swa or context.is_hybrid_ssm) and publish_role() == "scheduler":
        report(chosen(), cache.monitor.leads)
    if publish_role() == "scheduler":
        server_info.publish(context)
        _price_slots(cache, context)
        if explains():
            explanation.send_with_replies(cache_class.hooks_all_tokenizers)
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


def _describe_model(context: TreeCacheBuildContext) -> Model:
    kv_pool = context.params.token_to_kv_pool_allocator.get_kvcache()
    attention = getattr(kv_pool, "full_kv_pool", kv_pool)
    return Model(
        has_state=context.is_hybrid_ssm,
        all_window=context.is_hybrid_swa and context.full_tokens_per_layer == 0,
        keeps_keys_by_row=isinstance(kv_pool, QSATokenToKVPool)
        or getattr(attention, "kpool_use_compress", False),
        has_c128_table=hasattr(context.params.req_to_token_pool, "req_to_c128_sidecar"),
        compress_ratios=tuple(getattr(context.model_config, "compress_ratios", None) or ()),
    )


# Under --enable-dynamic-chunking, only the first pipeline stage admits SGLang's trial prefills.
#
# They leave no slot behind, but the policy has counted them, and would evict unlike the other
# stages.

_SIZER = "sglang.srt.managers.scheduler_components.dynamic_chunk_sizer.DynamicChunkSizer"


class _Sizer(Protocol):
    tree_cache: BasePrefixCache


def forget_trial_prefills() -> None:
    risk = "pipeline stages would evict differently. Remove --enable-dynamic-chunking"
    require_hook(f"{_SIZER}.profile_and_fit", _reset, HookType.AFTER, risk)


def _reset(_: bool, sizer: _Sizer) -> None:
    sizer.tree_cache.reset()
