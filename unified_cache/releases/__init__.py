"""All that differs between SGLang's releases. Each states how it differs from the one before."""

from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unified_cache.startup.build import CacheClass

TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each tested release, oldest first, and the subpackage with its code."""


def installed() -> str:
    """The name of the code that fits the installed SGLang. Raises `StartupError` if none does."""
    import sglang

    from unified_cache.releases.selection import choose

    return choose(sglang.__version__, TESTED)


def cache_class() -> "CacheClass":
    return module("cache").UnifiedRadixCache


def module(name: str) -> ModuleType:
    """That module of the installed release's subpackage, as in `for_release`."""
    return for_release(f"{__name__}.{{}}.{name}")


def for_release(pattern: str) -> ModuleType:
    """Import the module whose name has the installed release in place of "{}", as in `cpu.{}`.

    A release that lacks the module has not changed there, and gets that of the one before it.
    """
    from unified_cache.releases.selection import latest

    return latest(pattern, installed(), TESTED)
