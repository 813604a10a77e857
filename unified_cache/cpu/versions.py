"""Everything in CPU mode that differs between SGLang 0.5 and 1.0."""

from typing import Any

import torch
from sglang import __version__
from torch import Tensor

from unified_cache.cpu import patching

_BEFORE_1_0 = __version__.startswith("0.")


def mamba_layer_cache(backend: Any, layer_id: int) -> Any:
    if _BEFORE_1_0:
        return backend.req_to_token_pool.mamba2_layer_cache(layer_id)
    return backend.state_layer_cache(layer_id)


def window_slots(backend: Any, full_slots: Tensor) -> Tensor:
    """Translate the slots in a request's row to their partners in the SWA pool."""
    if _BEFORE_1_0:
        return backend.token_to_kv_pool.translate_loc_from_full_to_swa(full_slots)
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

    return backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, full_slots)


def send_without_cuda() -> None:
    """A prefill server would pin its page numbers, and order its sends by CUDA events."""
    sender = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender"
    patching.replace(f"{sender}.supports_host_tensor_indices", False)
    if _BEFORE_1_0:
        patching.replace("torch.cuda.Event", torch.cpu.Event)
