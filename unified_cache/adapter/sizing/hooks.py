"""Puts our choice in the way of SGLang's sizing. Only a scheduler with this cache installs it."""

from dataclasses import dataclass
from functools import cache

from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_context, get_memory

from unified_cache.adapter.sizing.budget import GIB
from unified_cache.adapter.sizing.choice import Choice, choose
from unified_cache.names import BACKEND

_TARGET = f"{KVCacheConfigurator.__module__}.{KVCacheConfigurator.__name__}"


@dataclass
class _Outcome:
    choice: Choice | None = None


@cache
def install() -> None:
    """The registry only logs a hook that it cannot place. `chosen` tells whether ours ran."""
    for method, hook, kind in (
        ("_handle_max_mamba_cache", _before_states, HookType.BEFORE),
        ("config_from_budget", _before_tokens, HookType.BEFORE),
        ("resolve_max_num_reqs", _after_rows, HookType.AFTER),
    ):
        HookRegistry.register(f"{_TARGET}.{method}", hook, kind)
    HookRegistry.apply_hooks()


def chosen() -> Choice | None:
    return _outcome().choice


def revise(choice: Choice) -> None:
    _outcome().choice = choice


def _outcome() -> _Outcome:
    return get_context().get_buffer(__name__, _Outcome)


def _before_states(configurator: KVCacheConfigurator, total_rest_memory: float) -> None:
    _size(configurator, total_rest_memory * GIB)


def _before_tokens(configurator: KVCacheConfigurator, budget_bytes: int, **_: object) -> None:
    if configurator.mambaish_config is None:
        is_first = configurator.is_hybrid_swa
    else:  # states are sized before this, except in the shared memory of 1.0.1
        is_first = get_memory().enable_unified_memory
    if is_first:
        _size(configurator, budget_bytes)


def _size(configurator: KVCacheConfigurator, memory: float) -> None:
    outcome, settings = _outcome(), get_memory()
    is_ours = settings.radix_cache_backend == BACKEND and not settings.disable_radix_cache
    if is_ours and outcome.choice is None:
        outcome.choice = Choice()  # our trials pass through these hooks too
        outcome.choice = choose(configurator, memory)
        get_context().override(BACKEND, **outcome.choice.ratios)


def _after_rows(rows: int, *_: object, **__: object) -> int:
    choice = chosen()
    return min(rows, choice.ours.rows) if choice and choice.ratios and choice.ours else rows
