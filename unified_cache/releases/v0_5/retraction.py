"""Keeps replies right when SGLang 0.5 retracts a request.

A prefill's input logprobs are one flat tensor, which SGLang deals out to the requests in turn. It
passes over a request that was retracted or has finished since the launch, but not over its share,
so those behind it get another's logprobs. 1.0.1 has mended that.
"""

from collections.abc import Callable

import torch

from unified_cache.engine import retraction
from unified_cache.engine.objects import Batch, Req, SglangObject


def update_running_batch(
    update: Callable[..., object], scheduler: SglangObject, batch: Batch
) -> object:
    return retraction.update_running_batch(
        lambda: scheduler.result_queue,
        lambda: scheduler.result_queue.popleft(),
        update,
        scheduler,
        batch,
    )


def drop_skipped_logprobs(
    process: Callable[..., object], processor: SglangObject, batch: Batch, result: SglangObject
) -> object:
    if batch.return_logprob and processor.is_generation and any(map(_is_skipped, batch.reqs)):
        _drop_logprobs(processor, batch, result)
    return process(processor, batch, result)


def _drop_logprobs(processor: SglangObject, batch: Batch, result: SglangObject) -> None:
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
