"""Where a server of SGLang 1.0 on a CPU differs."""

from types import MappingProxyType

from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

from unified_cache.releases import interfaces
from unified_cache.releases.objects import (
    AttentionBackend,
    SglangObject,
)


class CpuMode(interfaces.CpuMode):
    transfer_stand_ins = MappingProxyType({})

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.state_layer_cache(layer_id)

    def window_slots(self, backend: AttentionBackend, full_slots: Tensor) -> Tensor:
        return backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, full_slots)
