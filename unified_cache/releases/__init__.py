"""The only package that knows SGLang's releases. Each has a subpackage with the same modules."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unified_cache.adapter.factory import CacheClass

TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each tested release, oldest first, and its subpackage."""


def cache_class() -> "CacheClass":
    return module("cache").UnifiedRadixCache


def module(name: str) -> ModuleType:
    """That module of the subpackage that fits the installed SGLang, or a `StartupError`."""
    import sglang

    from unified_cache.releases.selection import choose

    return import_module(f"{__name__}.{choose(sglang.__version__, TESTED)}.{name}")
