"""Keeps replies right when SGLang 0.5 retracts a request.

A prefill's input logprobs are one flat tensor, which SGLang deals out to the requests in turn. It
passes over a request that was retracted or has finished since the launch, but not over its share,
so those behind it get another's logprobs. 1.0.1 has mended that.
"""

import torch
from sglang.srt.mem_cache.registry import TreeCacheBuildContext
from sglang.srt.plugins.hook_registry import HookType

from unified_cache.engine.hooks import require_hook
from unified_cache.engine.objects import Batch, Req, SglangObject
from unified_cache.engine.retraction import DecodeRetraction

_PROCESS_PREFILL = (
    "sglang.srt.managers.scheduler_components.batch_result_processor"
    ".SchedulerBatchResultProcessor.process_batch_result_prefill"
)
_SHIFTED = "a request can get another's input logprobs. Remove --radix-cache-backend"
_ON_DECODE_SERVERS = DecodeRetraction(
    retract="sglang.srt.managers.schedule_batch.ScheduleBatch.retract_decode",
    steps_in_flight=lambda scheduler: len(scheduler.result_queue),
    pop_step=lambda scheduler: scheduler.result_queue.popleft(),
)


def install(context: TreeCacheBuildContext) -> None:
    _ON_DECODE_SERVERS.install(context)
    require_hook(_PROCESS_PREFILL, _drop_skipped_logprobs, HookType.BEFORE, _SHIFTED)


def _drop_skipped_logprobs(processor: SglangObject, batch: Batch, result: SglangObject) -> None:
    if not (batch.return_logprob and processor.is_generation and any(map(_is_skipped, batch.reqs))):
        return
    output = result.logits_output
    if output.input_token_logprobs is None:
        return
    # SGLang's own first steps: the tensor may still be on its way to the host.
    if result.copy_done is not None:
        result.copy_done.synchronize()
    output.finalize_input_logprobs()
    count = processor.logprob_result_processor.calculate_num_input_logprobs
    spans = result.extend_input_len_per_req, result.extend_logprob_start_len_per_req
    logprobs, start = output.input_token_logprobs, 0
    for req, length, first in zip(batch.reqs, *spans, strict=False):
        end = start + count(req, length, first)
        if _is_skipped(req):
            logprobs = torch.cat([logprobs[:start], logprobs[end:]])
        else:
            start = end
    output.input_token_logprobs = logprobs


def _is_skipped(req: Req) -> bool:
    return bool(req.is_retracted or (req.finished() and req.inflight_middle_chunks <= 0))
