"""Keeps replies right when SGLang 1.0 retracts a request."""

from sglang.srt.mem_cache.registry import TreeCacheBuildContext

from unified_cache.engine.objects import Batch, SglangObject
from unified_cache.engine.retraction import DecodeRetraction


def _pop_step(scheduler: SglangObject) -> tuple[Batch, SglangObject]:
    step = scheduler.inflight_steps.popleft()
    return step.batch, step.result


_ON_DECODE_SERVERS = DecodeRetraction(
    retract="sglang.srt.managers.schedule_batch.retract_decode",
    steps_in_flight=lambda scheduler: len(scheduler.inflight_steps),
    pop_step=_pop_step,
)


def install(context: TreeCacheBuildContext) -> None:
    _ON_DECODE_SERVERS.install(context)
