"""How CPU mode meets SGLang 1.0. `release.Release` describes each member."""

from torch import Tensor

from unified_cache.cpu.release import Release
from unified_cache.engine.objects import AttentionBackend, Batch, Layer, SglangObject


class Release10(Release):
    id_space_module = "sglang.srt.mem_cache.kv.alloc.id_space"
    shared_allocator_module = "sglang.srt.mem_cache.kv.alloc.chain"

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.state_layer_cache(layer_id)

    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        return backend.runner_ids.ids_in(self.id_space(in_window), slots)

    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs

        window = backend.runner_ids.write_ids(batch, self.id_space(in_window=True))
        windows = window_write_locs(backend.runner_ids, window)
        slots = KVWriteLoc.for_batch(batch, window_locs=windows)
        backend.kv_layers.layer(layer.layer_id).store(layer, slots, keys, values)


RELEASE = Release10()
