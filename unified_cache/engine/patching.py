"""Replaces SGLang's functions by their dotted names, for the hooks, CPU mode and the replay.

SGLang's own hook registry only logs a target that has moved, and passes over one that another
plugin has hooked already. Here a missing target is an error, and replacements stack.
"""

import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FunctionType, ModuleType

from unified_cache.engine.objects import SglangObject


class MissingTargetError(RuntimeError):
    def __init__(self, target: str, cause: object) -> None:
        super().__init__(f"this SGLang lacks {target} ({cause})")


def resolve(target: str) -> SglangObject:
    """What a dotted name stands for now. Raises `MissingTargetError`."""
    path, _, name = target.rpartition(".")
    try:
        # `resolve_name` would hide why a module fails to import. Classes begin with a capital.
        import_module(re.split(r"\._?[A-Z]", path)[0])
        return getattr(pkgutil.resolve_name(path), name)
    except (ImportError, AttributeError) as error:
        raise MissingTargetError(target, error) from error


def wrap(target: str, wrapper: Callable[[SglangObject], object]) -> None:
    """Set the dotted name to `wrapper(its present value)`, for good."""
    replacement = wrapper(resolve(target))
    setattr(*_place_of(target), replacement)


def replace(target: str, value: object) -> None:
    wrap(target, lambda _: value)


def wrap_everywhere(target: str, wrapper: Callable[[SglangObject], object]) -> None:
    """As `wrap`, and also in SGLang's modules that have imported the function by its name."""
    original, (owner, name) = resolve(target), _place_of(target)
    wrap(target, wrapper)
    if isinstance(owner, ModuleType) and isinstance(original, FunctionType):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("sglang.") and vars(module).get(name) is original:
                setattr(module, name, getattr(owner, name))


@contextmanager
def replaced(values: Mapping[str, object], may_lack: Container[str] = ()) -> Iterator[None]:
    """Set each dotted name for a while. Only those in `may_lack` need not exist."""
    with ExitStack() as undo:
        for target, value in values.items():
            owner, name = _place_of(target)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            elif target in may_lack:
                undo.callback(delattr, owner, name)
            else:
                raise MissingTargetError(target, "a replay needs it")
            setattr(owner, name, value)
        yield


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while. Whatever else is set meanwhile is undone too."""
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def quietly(*more_loggers: str) -> Iterator[None]:
    """Let only errors of SGLang's through. It logs each trial as if it were the real thing."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("sglang", *more_loggers)):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _place_of(target: str) -> tuple[object, str]:
    path, _, name = target.rpartition(".")
    return pkgutil.resolve_name(path), name
