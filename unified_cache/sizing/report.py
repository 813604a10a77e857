"""Tells the operator how the pools were sized."""

import logging

from sglang.srt.runtime_context import get_memory, get_server_args

from unified_cache.engine.flags import flag_of
from unified_cache.settings import read_variables
from unified_cache.sizing.choice import Choice
from unified_cache.sizing.rule import ServerPools
from unified_cache.sizing.sharing import SIZING_VARIABLE, sharing_of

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
        logger.info("unified-cache: %s", describe(choice))


def describe(choice: Choice) -> str:
    return f"{_sizes(choice)} {sharing_of(get_server_args())}".rstrip()


def _sizes(choice: Choice) -> str:
    left = "; ".join(choice.left)
    if get_memory().enable_unified_memory and choice.ours is None:
        return "the pools share one memory."
    if choice.ours is None or choice.stock is None:
        return f"the pools keep SGLang's sizes: {left}."
    if choice.shared:
        return (
            f"the pools share one memory, with room for {choice.ours.room:,} running requests."
            f" SGLang would have spent some of it on a table for {choice.stock.room:,}."
            " --max-running-requests sets another number."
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
