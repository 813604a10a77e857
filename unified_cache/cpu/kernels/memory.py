"""The kernels of SGLang's memory pools: those that allocate slots, and the copies to the host.

With them --enable-unified-memory and the host tier run on a CPU, in a server and in a replay. The
pools themselves, and the compaction of shared memory, are SGLang's own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
from sglang.srt.runtime_context import get_memory
from torch import Tensor

from unified_cache.cpu.release import release
from unified_cache.engine import patching
from unified_cache.engine.objects import SglangObject

_Backends = Callable[..., tuple[str | None, ...]]

_POOLS = "sglang.srt.mem_cache.pool_host"
_FLAGS = "sglang.srt.arg_groups.hicache_hook"


# Allocation


def extend_pages(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free: Tensor, out: Tensor, page: int, _: str
) -> None:
    """Write each request's new slots to `out`: the rest of its last page, and then free pages.

    With pages of 4, a request that grows from 6 tokens to 13, whose last slot is 21, gets 22 and
    23. If the free pages are 9 and 2, it then gets 36 to 39, and 8. SGLang's own CPU kernel gives
    the same slots, but is several times slower.
    """
    slots, free_pages, offsets = out.numpy(), free.numpy(), np.arange(page)
    at = used = 0
    for start, end, last in zip(starts.tolist(), ends.tolist(), last_slots.tolist(), strict=True):
        head = min(end - start, -start % page)
        rest = end - start - head
        pages = free_pages[used : used + -(-rest // page)]
        slots[at : at + head] = last + 1 + offsets[:head]
        slots[at + head : at + head + rest] = (pages[:, None] * page + offsets).ravel()[:rest]
        at, used = at + head + rest, used + len(pages)


@dataclass(frozen=True)
class _TritonKernel:
    """A function that can be called as `kernel[grid](...)`. Its last argument is the page size."""

    run: Callable[..., None]

    def __getitem__(self, _grid: object) -> Callable[..., None]:
        return self.run


@_TritonKernel
def extend_kernel(
    starts: Tensor, ends: Tensor, last: Tensor, free: Tensor, out: Tensor, *sizes: int
) -> None:
    extend_pages(starts, ends, last, free, out, sizes[-1], "cpu")


@_TritonKernel
def decode_kernel(ends: Tensor, last: Tensor, free: Tensor, out: Tensor, *sizes: int) -> None:
    extend_pages(ends - 1, ends, last, free, out, sizes[-1], "cpu")


def allocation_kernels() -> dict[str, object]:
    """The shared pools' own, by their dotted names."""
    module = release().shared_allocator_module
    return {
        f"{module}.alloc_extend_kernel": extend_kernel,
        f"{module}.alloc_decode_kernel": decode_kernel,
    }


# Shared memory


def _with_reference_attention(backends_of: _Backends) -> _Backends:
    """Report our attention as Triton's: SGLang allows shared memory only with listed back ends."""

    def backends(*flags: SglangObject) -> tuple[str | None, ...]:
        is_shared = (flags[0] if flags else get_memory()).enable_unified_memory
        alias = {"torch_native": "triton"} if is_shared else {}
        return tuple(name and alias.get(name, name) for name in backends_of(*flags))

    return backends


def _allowing_shared_memory(reject: Callable[..., None]) -> Callable[..., None]:
    def reject_others(platform: SglangObject, *, subsystem: str) -> None:
        if "--enable-unified-memory" not in subsystem:
            reject(platform, subsystem=subsystem)

    return reject_others


def install_shared_memory() -> None:
    for lister in (
        "sglang.srt.arg_groups.kv_cache_hook.attention_backends_of",
        "sglang.srt.mem_cache.kv_cache_configurator.attention_backends",
    ):
        patching.wrap(lister, _with_reference_attention)
    patching.wrap(
        "sglang.srt.mem_cache.kv_cache_configurator.reject_out_of_tree_path",
        _allowing_shared_memory,
    )
    for name, kernel in allocation_kernels().items():
        patching.replace(name, kernel)
    # Before it moves a page, the allocator makes this stream wait for the last forward pass.
    patching.replace("torch.cuda.current_stream", torch.cpu.current_stream)


# The host tier, whose "direct" copies become tensor indexing


def _copy_layers(
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].to(target.device)


def _load_layer(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    """For the page-first layout, which indexes a host buffer by page, layer and place in a page."""
    pages, places = src_indices // page_size, src_indices % page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[pages, layer_id, places].to(device.device)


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
        dst_ptrs[buffer][pages, layer, places] = device[src_indices].cpu()


_DIRECT_COPIES: Mapping[str, object] = {
    "transfer_kv_direct": _copy_layers,
    "transfer_kv_per_layer_direct_pf_lf": _load_layer,
    "transfer_kv_all_layer_direct_lf_pf": _store_layers,
}


def host_kernels(copies: Mapping[str, object] = _DIRECT_COPIES) -> dict[str, object]:
    """Names that SGLang's host pools bind only where there is a GPU."""
    pools = [f"{_POOLS}.{pool}" for pool in ("mha", "mla", "mamba", "dsa", "unified")]
    modules = *pools, "sglang.srt.mem_cache.memory_pool_host"
    return {f"{module}.{name}": copy for module in modules for name, copy in copies.items()}


def bind_host_kernels(copies: Mapping[str, object]) -> None:
    for target, kernel in host_kernels(copies).items():
        module, _, name = target.rpartition(".")
        setattr(import_module(module), name, kernel)


def host_stand_ins() -> dict[str, object]:
    return {
        f"{_POOLS}.common._cuda_host_register": lambda *_, **__: None,
        # SGLang would insist on 10 GiB of spare host memory, however small the pools.
        f"{_POOLS}.base.HICACHE_HOST_MEMORY_RESERVE_BYTES": 0,
        "sglang.srt.mem_cache.l2_transfer.device_module": torch.cpu,
        "sglang.srt.managers.cache_controller.device_module": torch.cpu,
    }


def _with_direct_copies(resolve: Callable[[SglangObject], None]) -> Callable[[SglangObject], None]:
    def resolve_as_direct(server_args: SglangObject) -> None:
        # SGLang refuses the unified key scheme with direct copies. It is left alone, so that the
        # launch gets as far as this cache's own refusal of that scheme.
        if getattr(server_args, "hicache_storage_key_scheme", None) != "unified":
            declare = import_module(_FLAGS).declare_resolution
            declare(server_args, __name__, hicache_io_backend="direct")
        resolve(server_args)

    return resolve_as_direct


def _unpinned(page_of: Callable[[SglangObject], Tensor]) -> Callable[[SglangObject], Tensor]:
    """Stock's storage tier reads into pinned pages, and pinning needs a GPU."""

    def page(pool: SglangObject) -> Tensor:
        pool.pin_memory = False
        return page_of(pool)

    return page


def install_host_tier() -> None:
    for pool in "mha.MHATokenToKVPoolHost", "mamba.MambaPoolHost":
        patching.wrap(f"{_POOLS}.{pool}.get_dummy_flat_data_page", _unpinned)
    for target, value in host_stand_ins().items():
        patching.replace(target, value)
    install_direct_copies()


def install_direct_copies() -> None:
    bind_host_kernels(_DIRECT_COPIES)
    patching.wrap(f"{_FLAGS}.resolve_layout_io_compatibility", _with_direct_copies)
