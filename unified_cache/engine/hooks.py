"""Hooks that right replies depend on. SGLang only logs a hook that it cannot install."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from unified_cache.settings import StartupError


@cache
def require_hook(target: str, hook: Callable[..., object], kind: HookType, risk: str) -> None:
    """Install a hook, or refuse the launch. `risk` says what would go wrong, and what to do."""
    before = _resolve(target)
    HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    if _resolve(target) is before:
        cause = "this SGLang lacks it" if before is None else "another plugin may have hooked it"
        raise StartupError(f"Cannot hook {target}: {cause}. Without the hook, {risk}.")


def _resolve(target: str) -> object:
    with suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(target)
    return None
