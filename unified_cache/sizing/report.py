"""Tells the operator how the pools were sized."""

import copy
import logging

from sglang.srt.arg_groups import kv_cache_hook
from sglang.srt.arg_groups.kv_shard_hook import handle_kv_cache_sharding
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.overrides import collect_model_override_declarations, declare_resolution
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.runtime_context import get_memory, get_schedule, get_server_args, get_spec

from unified_cache.names import BACKEND
from unified_cache.settings import read_variables
from unified_cache.sizing.budget import flag_of, quietly
from unified_cache.sizing.choice import SIZING_VARIABLE, Choice
from unified_cache.sizing.rule import ServerPools

logger = logging.getLogger(__name__)


def report(choice: Choice | None, leads: bool) -> None:
    """For a server whose model has windows or states. Of its ranks, the one that `leads` speaks."""
    if choice is None and read_variables().size_pools:
        logger.warning(
            "unified-cache: THE POOLS WERE NOT SIZED, because SGLang did not run our hook. They"
            " have SGLang's default split, which can cost most hits. `unified-cache plan` gives"
            " flags to use meanwhile."
        )
    elif choice is not None and leads:
        # Whether a draft fits there shows only as the pools are built.
        may_share = get_spec().speculative_algorithm is None and allows_shared_memory()
        better = " For more hits, add --enable-unified-memory." if may_share else ""
        logger.info("unified-cache: %s%s", describe(choice), better)


def describe(choice: Choice) -> str:
    left = "; ".join(choice.left)
    if choice.ours is None or choice.stock is None:
        return f"the pools keep SGLang's sizes: {left}."
    if choice.shared:
        return (
            f"the pools share one memory, with room for {choice.ours.room:,} running requests."
            f" SGLang would have spent some of it on a table for {choice.stock.room:,};"
            f" {SIZING_VARIABLE}=0 restores that."
        )
    if not choice.ratios:
        return f"the pools keep SGLang's sizes, {_outline(choice.ours)}: {left}."
    flags = " ".join(f"{flag_of(name)} {value:g}" for name, value in choice.ratios.items())
    return (
        f"sized the pools to {_outline(choice.ours)}, as {flags} would{left and '; '}{left}."
        f" SGLang would have chosen {_outline(choice.stock)}; {SIZING_VARIABLE}=0 restores that."
    )


def _outline(split: ServerPools) -> str:
    return f"{split.sizes} (room for {split.room:,} running requests)"


def allows_shared_memory() -> bool:
    """Whether SGLang's own checks would pass this launch with --enable-unified-memory added."""
    # With the flag SGLang drops preemption, and copies to the host by kernels that no test runs.
    memory, preempts = get_memory(), get_schedule().enable_priority_scheduling
    if memory.enable_unified_memory or memory.enable_hierarchical_cache or preempts:
        return False
    try:
        trial = copy.deepcopy(get_server_args())  # the checks change what they are given
        declare_resolution(trial, BACKEND, enable_unified_memory=True)
        model = model_config_of(trial)
        with quietly():
            hf_config = model.hf_config
            collect_model_override_declarations(hf_config.architectures[0], trial, hf_config)
            handle_kv_cache_sharding(trial)
            kv_cache_hook.handle_kv4_compatibility(trial)
            kv_cache_hook.handle_mxfp8_kv_cache_compatibility(trial)
            kv_cache_hook.handle_page_major_kv_layout(trial)
            kv_cache_hook.handle_unified_memory_pool(trial)
    except Exception:  # they refuse with an error of any kind
        return False
    return not (model.is_hybrid_swa and model.attention_arch == AttentionArch.MLA)
