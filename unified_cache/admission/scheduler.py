"""The hooks by which the scheduler asks the cache. They leave any other cache alone."""

from collections.abc import Callable
from enum import Enum
from sys import modules

from sglang.srt.runtime_context import get_schedule

from unified_cache.admission.gate import Verdict
from unified_cache.engine.objects import Adder, Req, SglangObject


def order_in_place(
    sort: Callable[..., None],
    policy: SglangObject,
    queue: list[Req],
    *more: object,
    **options: object,
) -> None:
    """Around `calc_priority` of SGLang 0.5."""
    sort(policy, queue, *more, **options)
    if getattr(policy.tree_cache, "has_gate", False):
        is_ranked = policy.waiting_queue_prefix_matched(queue)
        policy.tree_cache.order_queue(queue, policy.policy.value, is_ranked)


def order(
    sort: Callable[..., list[Req]], planner: SglangObject, *more: object, **options: object
) -> list[Req]:
    """Around `calc_priority` of SGLang 1.0."""
    queue = sort(planner, *more, **options)
    if getattr(planner.tree_cache, "has_gate", False):
        is_ranked = planner.waiting_queue_prefix_matched(queue)
        planner.tree_cache.order_queue(queue, get_schedule().schedule_policy, is_ranked)
    return queue


def offer(
    add: Callable[..., Enum], adder: Adder, req: Req, *more: object, **options: object
) -> Enum:
    """Around `add_one_req`."""
    cache = adder.tree_cache
    verdict = cache.judge(req, adder) if getattr(cache, "has_gate", False) else Verdict.ADMIT
    if verdict is Verdict.ADMIT:
        return add(adder, req, *more, **options)
    # NO_TOKEN would shut out warm arrivals too, until a running request ends.
    results = modules[add.__module__].AddReqResult
    return results.CONTINUE if verdict is Verdict.SKIP else results.OTHER
