"""Follows the weights that a server has now, which need not be those that it started with."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from sglang.srt.runtime_context import get_context, get_exec, get_model, get_serving, publish_role

from unified_cache.engine import hooks, patching
from unified_cache.storage.identity.model_files import Load, Source, loaded

logger = logging.getLogger(__name__)

HOOKS = "updates of the weights"

Update = Callable[[object, Any], Any]
"""A method of SGLang's weight updater, which takes a request."""


class Weights(NamedTuple):
    """Every rank has the same."""

    version: str | None
    update: int
    """How many times they have changed."""
    are_changing: bool
    """An update is under way, so they are neither the old ones nor the new."""


class Reload(NamedTuple):
    load: Load
    tensors: frozenset[str] | None
    """None if the files do not list them."""


@dataclass
class History:
    version: str | None
    update: int = 0
    are_changing: bool = False
    reloads: list[Reload] = field(default_factory=list)
    """Each may hold only some tensors, so the earlier ones and the launch's files still count."""
    doubt: str | None = None
    """Why files no longer tell what the weights are."""
    versions: dict[str | None, int] = field(default_factory=dict)
    """The first update that each has stood for."""

    def change(self, doubt: str | None) -> None:
        current()  # the version is the old weights'
        self.update += 1
        self.doubt = self.doubt or doubt


def history() -> History:
    return get_context().get_buffer(__name__, lambda: History(get_serving().weight_version))


def current() -> Weights:
    past, version = history(), get_serving().weight_version
    if version != past.version:
        # Some trainers write straight into the GPUs' memory, and then only set the version.
        past.version, past.update = version, past.update + 1
        past.doubt = past.doubt or "their version has changed with no load from files"
    if not past.are_changing:
        past.versions.setdefault(version, past.update)
    return Weights(version, past.update, past.are_changing)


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
    # A replay starts many servers in one process.
    vars(history()).update(vars(History(get_serving().weight_version)))
    if publish_role() == "scheduler" and not missing_hooks():
        hook_updates()


def hook_updates() -> None:
    """Every other `update_weights_from_*` that SGLang has is taken for an update from tensors."""
    wrappers = dict(hooks.TABLE[HOOKS].wrappers)
    for name in dir(patching.resolve(f"sglang.srt.{hooks.UPDATER}")):
        if name.startswith("update_weights_from_"):
            wrappers.setdefault(f"{hooks.UPDATER}.{name}", "storage.identity.weights:from_tensors")
    for target, wrapper in wrappers.items():
        hooks.wrap_once(target, wrapper)


def missing_hooks() -> list[str]:
    """The calls of SGLang's that we could not hear of. A store is refused unless there are none."""
    return hooks.missing_targets(hooks.TABLE[HOOKS])


# The hooks


def from_disk(call: Update, updater: object, request: Any) -> Any:
    past, source = history(), Source(request.model_path, get_model().revision)
    before = source.files()
    past.change(None)
    doubt, are_changing = past.doubt, past.are_changing
    past.doubt, past.are_changing = "an update has failed, perhaps halfway", True
    try:
        reply = call(updater, request)
    finally:
        past.are_changing = are_changing
    if reply.success:
        load = loaded(source, str(request.load_format), before)
        tensors = _tensors(load)
        past.reloads = [
            *(r for r in past.reloads if not (tensors and r.tensors and r.tensors <= tensors)),
            Reload(load, tensors),
        ]
        past.version, past.doubt = get_serving().weight_version, doubt
    return reply


def _tensors(load: Load) -> frozenset[str] | None:
    """Those that the load has surely replaced."""
    if load.format != "auto" or load.doubt:
        return None
    with suppress(OSError, ValueError, LookupError, SafetensorError):
        if index := load.files.get("model.safetensors.index.json"):
            return frozenset(json.loads(index.path.read_bytes())["weight_map"])
        with safe_open(load.files["model.safetensors"].path, "numpy") as opened:
            return frozenset(opened.keys())
    return None


def from_tensors(call: Update, updater: object, request: Any) -> Any:
    history().change("they have been updated from tensors")
    return call(updater, request)


def begin_update(call: Update, updater: object, request: Any) -> Any:
    if (reply := call(updater, request)).success:
        history().change("they have been updated from tensors")
        history().are_changing = True
    return reply


def end_update(call: Update, updater: object, request: Any) -> Any:
    reply, past = call(updater, request), history()
    has_failed, past.are_changing = past.are_changing and not reply.success, False
    if has_failed:  # so that no version stands for these weights
        past.change(None)
    return reply


def release_memory(call: Update, updater: object, request: Any) -> Any:
    features = get_exec().features
    is_lost = features.enable_memory_saver and not features.enable_weights_cpu_backup
    if is_lost and "weights" in (request.tags or ["weights"]):
        history().change("their memory has been released")
    return call(updater, request)


def check(call: Update, updater: object, request: Any) -> Any:
    if request.action == "reset_tensors":
        history().change("they have been reset")
    return call(updater, request)
