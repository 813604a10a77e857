"""Where a server of SGLang 0.5 on a CPU differs."""

from types import MappingProxyType

import torch
from sglang.srt.mem_cache.kv_loc_plan import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from unified_cache.engine.objects import AttentionBackend, Batch, Layer, SglangObject
from unified_cache.releases import interfaces


class CpuMode(interfaces.CpuMode):
    transfer_stand_ins = MappingProxyType({"torch.cuda.Event": torch.cpu.Event})
    shared_allocator = "sglang.srt.mem_cache.allocator.unified_sub_pool"

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.req_to_token_pool.mamba2_layer_cache(layer_id)

    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        kind = IdSpaceKind.SLIDING_WINDOW if in_window else IdSpaceKind.FULL
        translate = backend.runner.kv_index_translator.space(kind).write
        return translate(slots) if translate else slots

    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        window = backend.runner.kv_index_translator.write_ids(batch, IdSpaceKind.SLIDING_WINDOW)
        slots = KVWriteLoc.for_batch(batch, swa_loc=window)
        backend.token_to_kv_pool.set_kv_buffer(layer, slots, keys, values)
