"""Chooses the module that fits the installed SGLang."""

from importlib import import_module
from typing import Any

from unified_cache.adapter import StartupError

MODULES = {"0.5.23": "sglang_0_5", "1.0.1": "sglang_1_0"}


def cache_class() -> Any:
    import sglang

    # The adapter leans on SGLang's internals, which change with every release.
    release = sglang.__version__.partition("+")[0].partition(".post")[0]
    if release not in MODULES:
        raise StartupError(
            f"SGLang {sglang.__version__} is not supported. Install SGLang {' or '.join(MODULES)},"
            " or remove --radix-cache-backend."
        )
    return import_module(f"{__name__}.{MODULES[release]}").UnifiedRadixCache
