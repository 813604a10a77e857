"""Many decode steps at once, which SGLang has no code for."""

from collections.abc import Iterator

import torch
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.mem_cache import allocation
from sglang.srt.runtime_context import get_exec, mamba_track_grid
from torch import Tensor

from unified_cache.engine.objects import Req, TreeCache
from unified_cache.replay.engine import MODEL_CONFIG
from unified_cache.replay.release import release


def slots_needed(reqs: list[Req], steps: int, page: int) -> int:
    room = (-req.kv.kv_committed_len % page for req in reqs)
    return sum(-(-(steps - spare) // page) * page for spare in room)


def allocate(cache: TreeCache, reqs: list[Req], steps: int) -> None:
    """Lengthen every request's row by `steps` slots."""
    table, count = cache.req_to_token_pool, steps * len(reqs)
    rows = torch.tensor([req.kv.req_pool_idx for req in reqs])
    old = torch.tensor([req.kv.kv_committed_len for req in reqs])
    if cache.page_size == 1:
        slots = allocation.alloc_token_slots(cache, count)
    else:
        last, new = table.req_to_token[rows, old - 1].long(), old + steps
        slots = allocation.alloc_paged_token_slots_extend(cache, old, old, new, new, last, count)
    table.write((rows[:, None], old[:, None] + torch.arange(steps)), slots.view(-1, steps).int())
    for req in reqs:
        req.kv.kv_allocated_len = req.kv.kv_committed_len = req.kv.kv_committed_len + steps
        req.decode_batch_idx += steps


def track_states(cache: TreeCache, req: Req, start: int, end: int) -> Iterator[tuple[Tensor, int]]:
    """Yield the slot and the length of each state that decoding from `start` to `end` keeps."""
    kv, grid = req.kv, mamba_track_grid(cache.page_size)
    for length in range(start - start % grid + grid, end + 1, grid):
        if get_exec().mamba.enable_mamba_extra_buffer_lazy:
            batch = release().new_batch([req], cache, MODEL_CONFIG)
            if not release().prepare_lazy_tracking(batch, grid):
                continue
            index = kv.mamba_next_track_idx
            SchedulerBatchResultProcessor.mamba_lazy_post_decode_at_boundary(
                None, req, batch, index
            )
        else:
            index = kv.mamba_last_track_idx = kv.mamba_next_track_idx
            kv.mamba_prev_track_seqlen = kv.mamba_last_track_seqlen
            kv.mamba_next_track_idx = cache.req_to_token_pool.get_mamba_ping_pong_other_idx(index)
        kv.mamba_last_track_seqlen = length
        yield kv.mamba_ping_pong_track_buffer[index], length
