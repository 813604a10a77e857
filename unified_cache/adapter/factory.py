"""Builds the cache for one scheduler, or says why it cannot."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.mem_cache.registry import default_radix_cache_factory
from sglang.srt.runtime_context import get_memory, get_serving

from unified_cache.adapter import StartupError


def build(cache_class: Any, context: Any) -> Any:
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    for feature in _unsupported(context):
        raise StartupError(f"{feature} is not supported. Remove it, or --radix-cache-backend.")
    return cache_class.from_context(context)


def _unsupported(context: Any) -> Iterator[str]:
    memory = get_memory()
    flags = {
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--hicache-storage-backend": memory.hicache_storage_backend,
        "--enable-hierarchical-cache": context.enable_hierarchical_cache,
        "--enable-streaming-session": get_serving().enable_streaming_session,
        "--enable-session-radix-cache": memory.enable_session_radix_cache,
        "--kv-events-config": context.params.enable_kv_cache_events,
    }
    yield from (flag for flag, given in flags.items() if given)
