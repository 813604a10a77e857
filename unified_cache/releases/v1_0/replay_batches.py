"""The requests and batches of SGLang 1.0."""

from types import MappingProxyType

import torch
from sglang.srt.managers import req, req_types
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from unified_cache.engine.objects import Batch, Req, SglangObject, TreeCache
from unified_cache.releases import interfaces


class ReplayBatches(interfaces.ReplayBatches):
    req_class = req.Req
    finish_length = req_types.FINISH_LENGTH
    has_checkpoint_levels = True
    stand_ins = MappingProxyType({})

    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch:
        pools = cache.req_to_token_pool, cache.token_to_kv_pool_allocator
        return ScheduleBatch.init_new(
            reqs, *pools, cache, model_config, SpeculativeAlgorithm.NONE, chunked_req=chunked
        )

    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        return bool(batch.mamba_lazy_prealloc_at_boundary(torch.tensor([True])))
