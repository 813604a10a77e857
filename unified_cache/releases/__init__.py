"""All that differs between SGLang's releases. Each states how it differs from the one before."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unified_cache.startup.build import CacheClass

TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each tested release, oldest first, and the name of its code."""


def cache_class() -> "CacheClass":
    return module("cache").UnifiedRadixCache


def module(name: str, release: str | None = None) -> ModuleType:
    """That module of a release's subpackage, as in `for_release`."""
    return for_release(f"{__name__}.{{}}.{name}", release)


def for_release(pattern: str, release: str | None = None) -> ModuleType:
    """Import the module whose name has the release in place of "{}", as in `replay.{}`.

    A release that lacks the module has not changed there, and gets that of the one before it.
    The default is the installed release, which raises `StartupError` if it is not supported.
    """
    if release is None:
        import sglang

        from unified_cache.releases.selection import choose

        release = choose(sglang.__version__, TESTED)
    releases = list(TESTED.values())
    names = map(pattern.format, reversed(releases[: releases.index(release) + 1]))
    return import_module(next(filter(find_spec, names)))
