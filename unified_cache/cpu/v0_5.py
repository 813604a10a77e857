"""How CPU mode meets SGLang 0.5. `release.Release` describes each member."""

from types import MappingProxyType

import torch
from torch import Tensor

from unified_cache.cpu.release import Release
from unified_cache.engine.objects import AttentionBackend, Batch, Layer, SglangObject


class Release05(Release):
    id_space_module = "sglang.srt.mem_cache.kv_loc_plan"
    shared_allocator_module = "sglang.srt.mem_cache.allocator.unified_sub_pool"
    transfer_stand_ins = MappingProxyType({"torch.cuda.Event": torch.cpu.Event})

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.req_to_token_pool.mamba2_layer_cache(layer_id)

    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        translate = backend.runner.kv_index_translator.space(self.id_space(in_window)).write
        return translate(slots) if translate else slots

    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        from sglang.srt.mem_cache.memory_pool import KVWriteLoc

        window = backend.runner.kv_index_translator.write_ids(batch, self.id_space(in_window=True))
        slots = KVWriteLoc.for_batch(batch, swa_loc=window)
        backend.token_to_kv_pool.set_kv_buffer(layer, slots, keys, values)


RELEASE = Release05()
