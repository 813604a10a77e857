"""Where a server of SGLang 1.0 on a CPU differs."""

from types import MappingProxyType

from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from torch import Tensor

from unified_cache.engine.objects import AttentionBackend, Batch, Layer, SglangObject
from unified_cache.releases import interfaces


class CpuMode(interfaces.CpuMode):
    transfer_stand_ins = MappingProxyType({})
    shared_allocator = "sglang.srt.mem_cache.kv.alloc.chain"

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.state_layer_cache(layer_id)

    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        kind = IdSpaceKind.SLIDING_WINDOW if in_window else IdSpaceKind.FULL
        return backend.runner_ids.ids_in(kind, slots)

    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        window = backend.runner_ids.write_ids(batch, IdSpaceKind.SLIDING_WINDOW)
        windows = window_write_locs(backend.runner_ids, window)
        slots = KVWriteLoc.for_batch(batch, window_locs=windows)
        backend.kv_layers.layer(layer.layer_id).store(layer, slots, keys, values)
