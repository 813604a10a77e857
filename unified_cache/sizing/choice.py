"""Chooses the ratios that the operator and the model have left to SGLang's defaults."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

import torch
from sglang.srt.arg_groups.model_override_base import ep_joiner_of, resolving_view
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import (
    get_context,
    get_disagg,
    get_memory,
    get_parallel,
    get_schedule,
    get_server_args,
)

from unified_cache.engine.flags import DEFAULT_POLICY, flag_of, policy_name
from unified_cache.engine.objects import SglangObject
from unified_cache.engine.patching import environment
from unified_cache.names import BACKEND
from unified_cache.settings import StartupError, read_variables
from unified_cache.sizing.budget import (
    GIB,
    STATE_RATIO,
    WINDOW_RATIO,
    Budget,
    Ratios,
    has_plain_pools,
    needs_of,
    undercharges_draft,
)
from unified_cache.sizing.rule import Needs, ServerPools, wanted_sizes
from unified_cache.sizing.sharing import SIZING_VARIABLE

logger = logging.getLogger(__name__)

_POOL_NAMES = {WINDOW_RATIO: "the SWA pool", STATE_RATIO: "the state pool"}
_SHARED = "they share one memory, and trade it as needed"


@dataclass(frozen=True)
class Choice:
    ratios: Ratios = field(default_factory=dict)
    """Ours. Empty if SGLang's sizes stand."""
    left: tuple[str, ...] = ()
    """What we left as it was, and why."""
    ours: ServerPools | None = None
    stock: ServerPools | None = None
    needs: Needs | None = None
    shared: bool = False
    """There is no split to choose, but the number of rows may be ours."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those of SGLang's that go with the ratios."""


def choose(configurator: KVCacheConfigurator, memory: float) -> Choice:
    """Every rank must call this, and gets the same ratios. `memory` is in bytes."""
    policy = policy_name(get_memory().radix_eviction_policy)
    budget = Budget(configurator, memory, unlocks_states=policy == DEFAULT_POLICY)
    try:
        choice = _propose(configurator, budget)
    except StartupError:
        raise
    except Exception as error:  # SGLang's sizes will do, or it will say why not
        logger.warning("unified-cache: could not size the pools.", exc_info=True)
        choice = Choice(left=(f"sizing failed ({error})",))
    ratios, rows = _agree(choice.ratios, choice.stock.rows if choice.stock else 0)
    if ratios != choice.ratios:
        left = choice.left if ratios else ("another rank cannot size its pools",)
        choice = replace(choice, ratios=ratios, left=left)
    if choice.stock is None or choice.needs is None or not ratios:
        return replace(choice, ours=choice.stock)
    ours = _split(budget, choice.needs, ratios)
    if get_schedule().max_running_requests is None and ours.rows > rows:
        # SGLang adds rows as FULL grows, each a context long, and their table is not budgeted.
        ours = ServerPools(ours.sizes, rows, min(ours.room, rows))
    return replace(choice, ours=ours, variables=budget.variables(ratios))


def _propose(configurator: KVCacheConfigurator, budget: Budget) -> Choice:
    if reason := _reason_to_leave_all(configurator):
        return Choice(left=(reason,), shared=reason == _SHARED)
    needs = needs_of(configurator)
    stock, limit = _split(budget, needs, {}), get_schedule().max_running_requests
    limit = limit and max(1, limit // configurator.attn_dp_size)
    if not _reason_to_leave_states(configurator):
        with environment(budget.variables([STATE_RATIO])):
            needs = needs_of(configurator)
    wanted, ratios, left = wanted_sizes(needs, stock, limit), dict[str, float](), []
    # States first, as SGLang divides what they leave.
    for name, size, had, reason_to_leave in (
        (STATE_RATIO, wanted.states, stock.sizes.states, _reason_to_leave_states),
        (WINDOW_RATIO, wanted.window_tokens, stock.sizes.window_tokens, _reason_to_leave_windows),
    ):
        if had and (reason := reason_to_leave(configurator)):
            left.append(f"{_POOL_NAMES[name]} is left alone, since {reason}")
        elif had and (size != had or ratios or (name == STATE_RATIO and (limit or 0) > stock.rows)):
            ratios[name] = budget.ratio_for(name, size, ratios)
    if limit and not left and needs.requests_for(wanted) < limit:
        left.append("room for all of --max-running-requests would take too much from FULL")
    if not (ratios or left):
        left.append("the running requests need pools of that size")
    return Choice(ratios, tuple(left), stock=stock, needs=needs)


def _split(budget: Budget, needs: Needs, ratios: Ratios) -> ServerPools:
    return needs.pools(budget.sizes(ratios), budget.rows(ratios))


def _agree(ratios: Ratios, stock_rows: int) -> tuple[Ratios, int]:
    """Pipeline stages hold different layers. The largest ratio leaves each of them its room, and
    SGLang's own stands unless all would change it. It would give all the fewest rows of any.
    """
    alone = get_parallel().launch_world_size == 1 or ep_joiner_of(resolving_view(get_server_args()))
    if alone or not torch.distributed.is_initialized():
        return ratios, stock_rows
    own = [*(ratios.get(name, inf) for name in _POOL_NAMES), -stock_rows]
    values = torch.tensor(own, dtype=torch.float64)
    group = get_parallel().world_group.cpu_group
    torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX, group)
    *largest, negated_rows = values.tolist()
    agreed = zip(_POOL_NAMES, largest, strict=True)
    return {name: value for name, value in agreed if value < inf}, -int(negated_rows)


def _reason_to_leave_all(configurator: KVCacheConfigurator) -> str | None:
    disaggregation = get_disagg()
    if not read_variables().size_pools:
        return f"{SIZING_VARIABLE} turns sizing off"
    if get_schedule().max_total_tokens is not None:
        return "--max-total-tokens is given"
    if disaggregation.disaggregation_mode == "decode" or disaggregation.enable_pd_role_switch:
        return "a decode server sets slots aside for requests that are yet to arrive"
    if configurator.post_capture_kv_active:
        return "SGLang sizes them again after capturing its graphs"
    if get_memory().enable_unified_memory:
        return _SHARED
    if not has_plain_pools(configurator):
        return "this model's pools follow rules of their own"
    if undercharges_draft(configurator):
        return "the draft model's KV takes more than SGLang budgets, and would grow with FULL"
    if configurator.is_hybrid_swa and configurator.sliding_window_size is None:
        return "the model states no window"
    if configurator.is_hybrid_swa and not configurator.layer_info.full_attention_layer_ids:
        return "no layer here has full attention"
    return None if needs_of(configurator).slot_bytes.tokens else "no layer here has attention"


def _reason_to_leave_states(configurator: KVCacheConfigurator) -> str | None:
    if get_schedule().max_mamba_cache_size is not None:
        return "--max-mamba-cache-size is given"
    return _who_set(configurator, STATE_RATIO)


def _reason_to_leave_windows(configurator: KVCacheConfigurator) -> str | None:
    model = configurator.model_config
    unchunked = model.is_multimodal and get_resolved_model_impl(model) == ModelImpl.TRANSFORMERS
    if unchunked or (get_schedule().chunked_prefill_size or 0) <= 0:
        return "without chunked prefill it must hold whole prompts"
    return _who_set(configurator, WINDOW_RATIO)


def _who_set(configurator: KVCacheConfigurator, ratio: str) -> str | None:
    if getattr(configurator.server_args, ratio) is not None:
        return f"{flag_of(ratio)} is given"
    if getattr(resolving_view(configurator.server_args), ratio) is not None:
        return "the model has a ratio of its own"
    return None


# The hooks, which put the choice in the way of SGLang's own sizing


@dataclass
class _Outcome:
    choice: Choice | None = None


def chosen() -> Choice | None:
    """None if SGLang has not run the hooks."""
    return _outcome().choice


def revise(choice: Choice) -> None:
    _outcome().choice = choice


def _outcome() -> _Outcome:
    return get_context().get_buffer(__name__, _Outcome)


def before_states(
    size_states: Callable[..., float], configurator: KVCacheConfigurator, total_rest_memory: float
) -> float:
    _size(configurator, total_rest_memory * GIB)
    return size_states(configurator, total_rest_memory)


def before_tokens(
    size_tokens: Callable[..., SglangObject],
    configurator: KVCacheConfigurator,
    budget_bytes: int,
    **options: object,
) -> SglangObject:
    if configurator.mambaish_config is None:
        is_first = configurator.is_hybrid_swa
    else:  # states are sized before this, except in the shared memory of 1.0.1
        is_first = get_memory().enable_unified_memory
    if is_first:
        _size(configurator, budget_bytes)
    return size_tokens(configurator, budget_bytes, **options)


def _size(configurator: KVCacheConfigurator, memory: float) -> None:
    outcome, settings = _outcome(), get_memory()
    is_ours = settings.radix_cache_backend == BACKEND and not settings.disable_radix_cache
    if is_ours and outcome.choice is None:
        outcome.choice = Choice()  # our trials pass through these hooks too
        outcome.choice = choose(configurator, memory)
        get_context().override(BACKEND, **outcome.choice.ratios)
        os.environ.update(outcome.choice.variables)


def cap_rows(count_rows: Callable[..., int], *args: object, **options: object) -> int:
    rows, choice = count_rows(*args, **options), chosen()
    return min(rows, choice.ours.rows) if choice and choice.ratios and choice.ours else rows
