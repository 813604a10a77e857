"""Where a server of SGLang 0.5 on a CPU differs."""

from types import MappingProxyType

import torch
from torch import Tensor

from unified_cache.releases import interfaces
from unified_cache.releases.objects import (
    AttentionBackend,
    SglangObject,
)


class CpuMode(interfaces.CpuMode):
    transfer_stand_ins = MappingProxyType({"torch.cuda.Event": torch.cpu.Event})

    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        return backend.req_to_token_pool.mamba2_layer_cache(layer_id)

    def window_slots(self, backend: AttentionBackend, full_slots: Tensor) -> Tensor:
        return backend.token_to_kv_pool.translate_loc_from_full_to_swa(full_slots)
