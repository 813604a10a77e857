"""Puts our version, the policy that runs and the pools' sizes on SGLang's /server_info."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Protocol

from sglang.srt.mem_cache.registry import TreeCacheBuildContext
from sglang.srt.runtime_context import get_context, get_memory, get_schedule

from unified_cache.engine.flags import policy_name
from unified_cache.sizing.choice import chosen

logger = logging.getLogger(__name__)


class _Reply(Protocol):
    internal_state: dict[str, object]


def publish(context: TreeCacheBuildContext) -> None:
    policy, choice = policy_name(context.params.eviction_policy), chosen()
    shared, ours = get_memory().enable_unified_memory, version("sglang-unified-cache")
    logger.info("unified-cache: version %s, with the policy %s.", ours, policy)
    _fields().update(
        # The scheduler's own copy has to read "lru".
        radix_eviction_policy=policy,
        unified_cache={
            "version": ours,
            "policy": policy,
            "shared_memory": shared,
            "sized_by_cache": bool(choice and choice.ratios),
            "pools": None if shared else _pools(context),
            "max_running_requests": context.params.req_to_token_pool.size,
        },
    )


def _pools(context: TreeCacheBuildContext) -> dict[str, int | None]:
    allocator, has_window = context.params.token_to_kv_pool_allocator, context.is_hybrid_swa
    return {
        "tokens": context.full_tokens_per_layer if has_window else allocator.size,
        "window_tokens": getattr(allocator, "size_swa", None) if has_window else None,
        "states": get_schedule().max_mamba_cache_size if context.is_hybrid_ssm else None,
    }


def _fields() -> dict[str, object]:
    return get_context().get_buffer(__name__, dict)


def add_to_init_info(get_info: Callable[..., dict[str, object]], scheduler: object) -> object:
    return get_info(scheduler) | _fields()


def add_to_internal_state(get_state: Callable[..., _Reply], *args: object) -> _Reply:
    """Under data parallelism SGLang passes on only the replicas' internal states."""
    reply = get_state(*args)
    reply.internal_state.update(_fields())
    return reply
