"""The requests and batches of SGLang 0.5."""

from types import MappingProxyType

import torch
from sglang.srt.managers import schedule_batch
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from unified_cache.engine.objects import Batch, Req, SglangObject, TreeCache
from unified_cache.releases import interfaces

_SAMPLING = "sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo"


class ReplayBatches(interfaces.ReplayBatches):
    req_class = schedule_batch.Req
    finish_length = schedule_batch.FINISH_LENGTH
    has_checkpoint_levels = False
    stand_ins = MappingProxyType({f"{_SAMPLING}.from_schedule_batch": lambda *_: None})

    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch:
        pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        overlap = False
        return schedule_batch.ScheduleBatch.init_new(
            reqs,
            *pools,
            cache,
            model_config,
            overlap,
            SpeculativeAlgorithm.NONE,
            chunked_req=chunked,
        )

    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        batch.seq_lens_cpu = torch.tensor([grid])
        batch.mamba_lazy_prealloc_at_boundary(grid)
        return True
