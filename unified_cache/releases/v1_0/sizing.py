"""Sizes the pools of SGLang 1.0, which pays for its table of requests out of shared memory.

Left alone, the table has up to 4,096 rows, each a context long: often a tenth of the memory.
"""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from unified_cache.engine.objects import SglangObject
from unified_cache.sizing.choice import chosen, revise
from unified_cache.sizing.rule import ServerPools, Sizes, affordable_rows


def cap_rows(
    size_plan: Callable[..., SglangObject],
    plan: SglangObject,
    inp: SglangObject,
    frozen: SglangObject = None,
) -> SglangObject:
    stock, choice = size_plan(plan, inp, frozen=frozen), chosen()
    # SGLang solves again once its pipeline stages have agreed on the rows.
    is_settled = frozen or inp.running_cap or inp.max_running_requests or not inp.budget_bytes
    if is_settled or choice is None or not choice.shared:
        return stock
    rows = affordable_rows(inp.budget_bytes, stock.fixed_bytes // stock.request_rows)
    if rows >= stock.max_running_requests:
        return stock
    ours = size_plan(plan, structs.replace(inp, running_cap=rows))
    revise(replace(choice, ours=_split(ours), stock=_split(stock)))
    return ours


def _split(sized: SglangObject) -> ServerPools:
    rows = sized.max_running_requests
    return ServerPools(Sizes(sized.full_tokens, sized.window_tokens), rows, rows)
