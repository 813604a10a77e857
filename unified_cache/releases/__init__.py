"""The only package that knows SGLang's releases. Each has a subpackage with the same modules."""

from importlib import import_module
from types import ModuleType
from typing import Any

TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each tested release, oldest first, and its subpackage."""


def cache_class() -> Any:
    return module("cache").UnifiedRadixCache


def module(name: str) -> ModuleType:
    """That module of the installed release's subpackage."""
    import sglang

    from unified_cache.adapter import StartupError

    # The adapter leans on SGLang's internals, which change with every release.
    release = sglang.__version__.partition("+")[0].partition(".post")[0]
    if release not in TESTED:
        raise StartupError(
            f"SGLang {sglang.__version__} is not supported. Install SGLang {' or '.join(TESTED)},"
            " or remove --radix-cache-backend."
        )
    return import_module(f"{__name__}.{TESTED[release]}.{name}")
