"""Sizes the pools of SGLang 0.5, which needs only the hooks that all releases share."""

from unified_cache.sizing.choice import install

__all__ = ["install"]
