"""Builds the cache for one scheduler, or says why it cannot."""

from typing import Any

from sglang.srt.mem_cache.registry import default_radix_cache_factory
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as StockCache
from sglang.srt.runtime_context import get_disagg, get_memory, get_observability

from unified_cache.adapter import StartupError


def build(cache_class: Any, context: Any) -> Any:
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    for feature, given in {**_unsupported(context), **cache_class.unsupported()}.items():
        if given:
            raise StartupError(f"{feature} is not supported. Remove it, or --radix-cache-backend.")
    # SGLang reserves host pins, streaming sessions and tlru for instances of its own class.
    StockCache.register(cache_class)
    cache = cache_class.from_context(context)
    backs_up_retractions = get_disagg().disaggregation_decode_retraction_backup == "host_pool"
    if context.enable_hierarchical_cache or backs_up_retractions:
        cache.init_hicache(context.server_args, context.params)
        counter = cache.cache_controller.layer_done_counter
        context.tp_worker.register_hicache_layer_transfer_counter(counter)
    return cache


def _unsupported(context: Any) -> dict[str, Any]:
    memory, checks, rows = get_memory(), get_observability(), context.params.req_to_token_pool
    host = context.enable_hierarchical_cache
    all_window = context.is_hybrid_swa and context.full_tokens_per_layer == 0
    return {
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--hicache-storage-backend": memory.hicache_storage_backend,
        "--hicache-host-memory-mode buffer_only": host
        and memory.hicache_host_memory_mode != "cache",
        "--enable-hierarchical-cache on a model without full attention": host and all_window,
        "--kv-canary-sweep-interval": checks.kv_canary != "none"
        and checks.kv_canary_sweep_interval,
        "DeepSeek V4's C128 sidecar on an NPU": hasattr(rows, "req_to_c128_sidecar"),
    }
