"""A prefix cache for hybrid models that plugs into stock SGLang."""

__all__ = ["UnifiedRadixCache"]


def __getattr__(name: str) -> object:
    # Loaded on first use: every SGLang process imports this package, whether it selects us or not.
    if name == "UnifiedRadixCache":
        from unified_cache.releases import cache_class

        return cache_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
