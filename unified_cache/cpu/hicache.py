"""Lets the host tier run on a CPU, where SGLang's "direct" copies become tensor indexing."""

from collections.abc import Callable, Sequence
from importlib import import_module

import torch
from torch import Tensor

from unified_cache.cpu import patching
from unified_cache.engine.objects import SglangObject

_POOLS = "sglang.srt.mem_cache.pool_host"
_FLAGS = "sglang.srt.arg_groups.hicache_hook"


def _copy_layers(
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


# In the other layout, a host buffer is indexed by page, layer and place in the page.


def _load_layer(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    pages, places = src_indices // page_size, src_indices % page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[pages, layer_id, places]


def _store_layers(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    pages, places = dst_indices // page_size, dst_indices % page_size
    for number, device in enumerate(src_ptrs):
        buffer, layer = divmod(number, len(src_ptrs) // len(dst_ptrs))
        dst_ptrs[buffer][pages, layer, places] = device[src_indices]


def kernels() -> dict[str, object]:
    """Names that SGLang's host pools bind only where there is a GPU."""
    copies = {
        "transfer_kv_direct": _copy_layers,
        "transfer_kv_per_layer_direct_pf_lf": _load_layer,
        "transfer_kv_all_layer_direct_lf_pf": _store_layers,
    }
    return {
        f"{_POOLS}.{pool}.{name}": copy
        for pool in ("mha", "mla", "mamba")
        for name, copy in copies.items()
    }


def replacements() -> dict[str, object]:
    return {
        f"{_POOLS}.common._cuda_host_register": lambda *_, **__: None,
        # SGLang would leave 10 GiB to others, however small the pools.
        f"{_POOLS}.base.HICACHE_HOST_MEMORY_RESERVE_BYTES": 0,
        "sglang.srt.mem_cache.l2_transfer.device_module": torch.cpu,
        "sglang.srt.managers.cache_controller.device_module": torch.cpu,
    }


def _with_direct_copies(resolve: Callable[[SglangObject], None]) -> Callable[[SglangObject], None]:
    def resolve_as_direct(server_args: SglangObject) -> None:
        # SGLang allows that scheme only with kernels, and this cache has to be asked to refuse it.
        if getattr(server_args, "hicache_storage_key_scheme", None) != "unified":
            declare = import_module(_FLAGS).declare_resolution
            declare(server_args, __name__, hicache_io_backend="direct")
        resolve(server_args)

    return resolve_as_direct


def _unpinned(page_of: Callable[[SglangObject], Tensor]) -> Callable[[SglangObject], Tensor]:
    """Stock's storage tier reads into such pages, and only a GPU can pin them."""

    def page(pool: SglangObject) -> Tensor:
        pool.pin_memory = False
        return page_of(pool)

    return page


def install() -> None:
    for pool in "mha.MHATokenToKVPoolHost", "mamba.MambaPoolHost":
        patching.wrap(f"{_POOLS}.{pool}.get_dummy_flat_data_page", _unpinned)
    for target, kernel in kernels().items():
        module, _, name = target.rpartition(".")
        setattr(import_module(module), name, kernel)
    for target, value in replacements().items():
        patching.replace(target, value)
    patching.wrap(f"{_FLAGS}.resolve_layout_io_compatibility", _with_direct_copies)
