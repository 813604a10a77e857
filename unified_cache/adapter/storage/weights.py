"""Names the weights that a server has now, which need not be those that it started with."""

import logging
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_serving

logger = logging.getLogger(__name__)

_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"


class Weights(NamedTuple):
    version: str | None
    update: int = 0
    """If the version does not tell them from earlier weights: which update has brought them."""


@dataclass
class _Updates:
    count: int = 0
    in_session: bool = False
    unnamed: Weights | None = None
    versions: set[str | None] = field(default_factory=set)
    """Those that have stood for some weights."""


def current() -> Weights:
    updates, version = _updates(), get_serving().weight_version
    if updates.in_session:
        return Weights(None, updates.count)
    if updates.unnamed is not None and updates.unnamed.version == version:
        return updates.unnamed
    updates.versions.add(version)
    return Weights(version)


class Provenance:
    """Which weights the KV of one `Contents` was computed with, whether or not it has a store."""

    def __init__(self) -> None:
        self.weights: Weights | None = current()
        """None once it may be a mixture."""

    def follow(self, is_empty: bool) -> None:
        if self.weights is not None and (now := current()) != self.weights:
            self.weights = now if is_empty else None
            if not is_empty:
                logger.warning(
                    "unified-cache: the weights or their version have changed under a cache that"
                    " is not empty. Nothing is written to storage until /flush_cache."
                )


def follow_updates() -> None:
    """Call at start-up, since a store may be attached after an update."""
    vars(_updates()).update(vars(_Updates()))  # a replay starts many servers in one process
    if _UPDATER in sys.modules:  # otherwise there is no scheduler
        _install_hooks()


@cache
def _install_hooks() -> None:
    for method, hook, kind in (
        ("begin_weight_update", _after_beginning, HookType.AFTER),
        ("end_weight_update", _after_ending, HookType.AFTER),
        ("update_weights_from_ipc", _unname, HookType.BEFORE),  # it may fail halfway
        # Each load that succeeds passes here, even if it asks for no flush.
        ("flush_cache_after_weight_update", _name, HookType.BEFORE),
    ):
        HookRegistry.register(f"{_UPDATER}.SchedulerWeightUpdaterManager.{method}", hook, kind)
    HookRegistry.apply_hooks()


def _after_beginning(reply: object, *_: object, **__: object) -> None:
    if getattr(reply, "success", True):
        _unname()
        _updates().in_session = True


def _after_ending(reply: object, *_: object, **__: object) -> None:
    if getattr(reply, "success", True):
        _updates().in_session = False
        _name()


def _unname(*_: object, **__: object) -> None:
    updates, version = _updates(), get_serving().weight_version
    updates.count += 1
    updates.unnamed = Weights(version, updates.count)


def _name(*_: object, **__: object) -> None:
    """The weights have changed. Only a version that is new can stand for them."""
    updates, version = _updates(), get_serving().weight_version
    _unname()
    if updates.in_session:
        return
    if version in updates.versions:
        logger.info(
            "unified-cache: the weights have changed with no new weight_version, so this server"
            " shares nothing in storage with others."
        )
    else:
        updates.versions.add(version)
        updates.unnamed = None


def _updates() -> _Updates:
    return get_context().get_buffer(__name__, _Updates)
