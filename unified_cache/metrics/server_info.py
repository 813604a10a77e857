"""Puts our version, the policy that runs and the pools' sizes on SGLang's /server_info."""

import logging
from functools import cache
from importlib.metadata import version
from typing import Protocol

from sglang.srt.mem_cache.registry import TreeCacheBuildContext
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_memory, get_schedule

from unified_cache.engine.flags import policy_name
from unified_cache.sizing.choice import chosen

logger = logging.getLogger(__name__)

_MANAGERS = "sglang.srt.managers"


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
    _install()


def _pools(context: TreeCacheBuildContext) -> dict[str, int | None]:
    allocator, has_window = context.params.token_to_kv_pool_allocator, context.is_hybrid_swa
    return {
        "tokens": context.full_tokens_per_layer if has_window else allocator.size,
        "window_tokens": getattr(allocator, "size_swa", None) if has_window else None,
        "states": get_schedule().max_mamba_cache_size if context.is_hybrid_ssm else None,
    }


def _fields() -> dict[str, object]:
    return get_context().get_buffer(__name__, dict)


@cache
def _install() -> None:
    """Under data parallelism SGLang passes on only the replicas' internal states."""
    states = "scheduler_components.internal_state.SchedulerInternalStateController"
    for target, hook in (
        ("scheduler.Scheduler.get_init_info", _after_init_info),
        (f"{states}.get_internal_state", _after_internal_state),
    ):
        HookRegistry.register(f"{_MANAGERS}.{target}", hook, HookType.AFTER)
    HookRegistry.apply_hooks()


def _after_init_info(info: dict[str, object], *_: object) -> None:
    info.update(_fields())


def _after_internal_state(reply: _Reply, *_: object) -> None:
    reply.internal_state.update(_fields())
