"""The default policy. docs/policies.md explains it."""

from unified_cache.core.policies.adaptive.policy import Adaptive

__all__ = ["Adaptive"]
