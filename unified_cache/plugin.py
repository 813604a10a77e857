"""The entry point that SGLang calls in each of its processes."""

from unified_cache.releases.backend import register

__all__ = ["register"]
