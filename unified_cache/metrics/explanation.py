"""Tells a client what became of its prompt: in the reply's `meta_info`, and in the log.

SGLang's `req.customized_info` carries lists with one item for each token. So a subclass of its
output streamer sends the explanation, and a hook in the tokenizer's process sets it down whole.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_serving

from unified_cache.core.history.misses import REASONS
from unified_cache.engine.objects import SglangObject
from unified_cache.engine.request import Req, notes_of
from unified_cache.metrics.holds import CAUSES
from unified_cache.names import EXPLANATION

logger = logging.getLogger(__name__)


class _Streamer(Protocol):
    def build_additional_customized_info(self, reqs: list[Req]) -> dict[str, Sequence[object]]: ...


def explain(req: Req) -> dict[str, object] | None:
    """Of its first admission, as SGLang's `cached_tokens` is. None if it has had none."""
    notes = notes_of(req)
    if notes.found is None or notes.misses is None:
        return None
    hit, seen = notes.found
    host, storage = req.cached_tokens_host, req.cached_tokens_storage
    by_tier = {"device": hit - host - storage, "host": host, "storage": storage}
    return {
        "hit_tokens": hit,
        "tier": next((tier for tier in reversed(by_tier) if by_tier[tier]), None),
        "hit_tokens_by_tier": by_tier,
        "miss_tokens": dict(zip(REASONS, notes.misses, strict=True)),
        "diverged_at": seen,
        "held_for": None if notes.held_for is None else CAUSES[notes.held_for],
        "held_seconds": round(notes.held_seconds, 3),
    }


def log(req: Req) -> None:
    # As JSON, since a client chooses the id.
    logger.info("unified-cache: explain %s", json.dumps({"rid": req.rid, **(explain(req) or {})}))


def send(get_class: Callable[..., type[_Streamer]], scheduler: SglangObject) -> type:
    """The hook in a scheduler, which has built its cache and asks for its streamer's class."""
    streamer_class, obstacle = get_class(scheduler), None
    reaches_workers = getattr(scheduler.tree_cache, "hooks_all_tokenizers", None)
    if reaches_workers is None:  # SGLang has turned the prefix cache off for this model
        return streamer_class
    if envs.SGLANG_RUST_SERVER.get():
        obstacle = "SGLang's Rust server"
    elif get_serving().tokenizer_worker_num > 1 and not reaches_workers:
        obstacle = "several tokenizer workers on this SGLang"
    if obstacle:
        logger.warning("unified-cache: with %s, explanations are only in the log.", obstacle)
        return streamer_class

    def build(streamer: _Streamer, reqs: list[Req]) -> dict[str, Sequence[object]]:
        others = streamer_class.build_additional_customized_info(streamer, reqs)
        return {**others, EXPLANATION: [explain(req) for req in reqs]}

    members = {"has_additional_customized_info": True, "build_additional_customized_info": build}
    return type(streamer_class.__name__, (streamer_class,), members)


def receive(
    update: Callable[..., None],
    manager: object,
    meta_info: dict[str, object],
    state: object,
    customized_info: Mapping[str, Sequence[object]],
    index: int,
    *more: object,
    **options: object,
) -> None:
    """The hook in a tokenizer's process."""
    others = {key: values for key, values in customized_info.items() if key != EXPLANATION}
    update(manager, meta_info, state, others, index, *more, **options)
    if EXPLANATION in customized_info and (explanation := customized_info[EXPLANATION][index]):
        meta_info[EXPLANATION] = explanation
