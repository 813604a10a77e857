"""Replaces SGLang's functions by name.

SGLang's hook registry logs a target that has moved and carries on. A missing kernel must stop the
server instead, or it would serve with results that are no longer exact.
"""

import pkgutil
from collections.abc import Callable

from unified_cache.engine.objects import SglangObject


def wrap(target: str, wrapper: Callable[[SglangObject], object]) -> None:
    """Set the dotted name `target` to `wrapper(its present value)`."""
    path, _, name = target.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"CPU mode needs {target}, which this SGLang lacks. Install a supported version."
        ) from error
    setattr(owner, name, wrapper(original))


def replace(target: str, value: object) -> None:
    wrap(target, lambda _: value)
