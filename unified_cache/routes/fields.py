"""Turns the caching fields of a request's body into `kv_hints`, on the routes that drop them."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from functools import cache
from typing import Any

from msgspec.structs import replace
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope, decode_kv_hints_envelope
from starlette.requests import Request

from unified_cache.engine.objects import SglangObject
from unified_cache.names import BACKEND, CHECKPOINT, RELEASE, RETAIN
from unified_cache.routes.blocks import Block, blocks_of, find_breakpoints
from unified_cache.settings import read_variables

logger = logging.getLogger(__name__)

_FIELDS = b"cache_control", b"prompt_cache_retention", b"kv_hints"
# Both APIs keep a prompt for about five minutes unless they are told otherwise.
_USUAL = "5m"
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_marked_blocks: ContextVar[Sequence[Block]] = ContextVar("marked_blocks", default=())


async def read_hints(
    generate: Callable[..., AsyncGenerator[object, None]],
    manager: object,
    obj: Any,
    request: object = None,
) -> AsyncGenerator[object, None]:
    """Around `generate_request`, which tokenizes the prompt before its first reply."""
    blocks: list[Block] = []
    if hasattr(obj, "kv_hints") and (body := await _body_with_fields(request)):
        blocks = blocks_of(body)
        obj.kv_hints = _with_retain(obj.kv_hints or body.get("kv_hints") or None, body, blocks)
    _marked_blocks.set(blocks if any(block.control for block in blocks) else ())
    async with aclosing(generate(manager, obj, request)) as replies:
        async for reply in replies:
            yield reply


async def _body_with_fields(request: object) -> Mapping[str, Any] | None:
    if not isinstance(request, Request) or request.scope["path"].endswith("/generate"):
        return None
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        return None
    data = await request.body()
    return await request.json() if any(field in data for field in _FIELDS) else None


@cache
def _may_retain() -> bool:
    """Clients send these fields by habit, so a server without `retain` does not warn of them."""
    return read_variables().retain_share > 0


def _with_retain(hints: object, body: Mapping[str, Any], blocks: Sequence[Block]) -> object:
    """A client's own `retain` or `release` comes before the other fields."""
    lifetimes = [block.control.get("ttl") or _USUAL for block in blocks if block.control]
    if retention := body.get("prompt_cache_retention"):
        lifetimes.append(_USUAL if retention in ("in_memory", "in-memory") else retention)
    if not (lifetimes and _may_retain()) or isinstance(hints, list):
        return hints
    envelope = decode_kv_hints_envelope(hints) if hints else None
    if envelope and any(action.action_type in (RETAIN, RELEASE) for action in envelope.actions):
        return envelope
    return _with_action(envelope, RETAIN, ttl_seconds=max(map(_seconds, lifetimes)))


def _seconds(lifetime: object) -> int:
    """0 if it cannot be read, which the scheduler counts as a malformed hint."""
    found = re.fullmatch(r"([0-9]{1,9})([smh])", str(lifetime))
    return int(found[1]) * _SECONDS[found[2]] if found else 0


def _with_action(envelope: KvHintsEnvelope | None, kind: str, **payload: object) -> object:
    action = KvHintAction(action_id=kind, action_type=kind, action_version="1.0", payload=payload)
    if envelope is None:
        return KvHintsEnvelope(protocol_version="0.1", message_id=BACKEND, actions=[action])
    return replace(envelope, actions=[*envelope.actions, action])


async def add_breakpoints(
    tokenize: Callable[..., Awaitable[SglangObject]], manager: SglangObject, obj: object
) -> SglangObject:
    """Around `_tokenize_one_request`. Only now is a block's place among the tokens known."""
    tokenized = await tokenize(manager, obj)
    if (blocks := _marked_blocks.get()) and tokenized.input_ids and manager.tokenizer is not None:
        try:
            positions = await asyncio.to_thread(
                find_breakpoints, blocks, tokenized.input_ids, manager.tokenizer
            )
        except Exception as error:  # whatever a tokenizer raises, it costs only a checkpoint
            _warn_once(type(error).__name__)
        else:
            if positions:
                hints = tokenized.kv_hints
                tokenized.kv_hints = _with_action(hints, CHECKPOINT, positions=positions)
    return tokenized


@cache
def _warn_once(error: str) -> None:
    logger.warning(
        "unified-cache: cache_control took no checkpoint, since the tokenizer could not decode the"
        " prompt (%s).",
        error,
    )
