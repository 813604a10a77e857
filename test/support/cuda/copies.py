"""The kernels with which SGLang's host tier copies by default, on raw pointers as theirs are.

In their names, `lf` is the device's layout, with a buffer for each layer. `pf` is the host's, in
which a slot's layers lie together. An `mla` kernel copies one buffer, and not keys and values.
"""

import ctypes

import torch

from support.cuda import findings, streams
from support.cuda.tensors import as_host_tensors, is_on_device, put_on_device


def _copy(source, target, src_indices, dst_indices, size, strides):
    with as_host_tensors():
        for indices in src_indices, dst_indices:
            assert indices.dtype in (torch.int32, torch.int64) and indices.is_contiguous(), (
                "unfit indices"
            )
            assert not len(indices) or is_on_device(indices), "the indices are on the host"
        pairs = list(zip(src_indices.tolist(), dst_indices.tolist(), strict=True))
    findings.launched("copy")
    streams.current().copies = True
    for read, written in pairs:
        assert read >= 0 and written >= 0, "a copy was given a slot that has no place"
        start, end = source + read * strides[0], target + written * strides[1]
        streams.touch_range(start, size, False, "a copy")
        streams.touch_range(end, size, True, "a copy")
        ctypes.memmove(end, start, size)


def _pointers(table, count=None):
    with as_host_tensors():
        return table.tolist()[:count]


def transfer_kv_per_layer_mla(src, dst, src_indices, dst_indices, item_size, **_):
    _copy(src.data_ptr(), dst.data_ptr(), src_indices, dst_indices, item_size, [item_size] * 2)


def transfer_kv_all_layer_mla(
    src_layers, dst_layers, src_indices, dst_indices, item_size, num_layers, **_
):
    layers = _pointers(src_layers, num_layers), _pointers(dst_layers, num_layers)
    for source, target in zip(*layers, strict=True):
        _copy(source, target, src_indices, dst_indices, item_size, [item_size] * 2)


def transfer_kv_per_layer_mla_pf_lf(
    src, dst, src_indices, dst_indices, layer_id, item_size, src_layout_dim, **_
):
    source, strides = src.data_ptr() + layer_id * item_size, (src_layout_dim, item_size)
    _copy(source, dst.data_ptr(), src_indices, dst_indices, item_size, strides)


def transfer_kv_all_layer_mla_lf_pf(
    src_layers, dst, src_indices, dst_indices, item_size, dst_layout_dim, num_layers, **_
):
    for layer, source in enumerate(_pointers(src_layers, num_layers)):
        target, strides = dst.data_ptr() + layer * item_size, (item_size, dst_layout_dim)
        _copy(source, target, src_indices, dst_indices, item_size, strides)


def transfer_kv_per_layer_pf_lf(src_k, dst_k, src_v, dst_v, **rest):
    transfer_kv_per_layer_mla_pf_lf(src_k, dst_k, **rest)
    transfer_kv_per_layer_mla_pf_lf(src_v, dst_v, **rest)


def transfer_kv_all_layer_lf_pf(src_k_layers, dst_k, src_v_layers, dst_v, **rest):
    transfer_kv_all_layer_mla_lf_pf(src_k_layers, dst_k, **rest)
    transfer_kv_all_layer_mla_lf_pf(src_v_layers, dst_v, **rest)


def transfer_kv_mamba_pf_lf(**arguments):
    transfer_kv_per_layer_mla_pf_lf(**arguments)


def transfer_kv_mamba_lf_pf(src_ptrs, **rest):
    transfer_kv_all_layer_mla_lf_pf(src_ptrs, **rest)


# The kernels that SGLang compiles at start-up. They take any stride, and so shared memory too.


def jit_transfer_hicache_one_layer_mla(
    cache_dst, cache_src, indices_dst, indices_src, element_dim, **_
):
    source, target = (each.view(-1, element_dim) for each in (cache_src, cache_dst))
    strides = [each.stride(0) * each.element_size() for each in (source, target)]
    size = element_dim * source.element_size()
    _copy(source.data_ptr(), target.data_ptr(), indices_src, indices_dst, size, strides)


def jit_transfer_hicache_one_layer(k_cache_dst, v_cache_dst, k_cache_src, v_cache_src, **rest):
    jit_transfer_hicache_one_layer_mla(k_cache_dst, k_cache_src, **rest)
    jit_transfer_hicache_one_layer_mla(v_cache_dst, v_cache_src, **rest)


def jit_transfer_hicache_all_layer_mla(
    ptr_dst, ptr_src, cache_dst_stride_bytes, cache_src_stride_bytes, **rest
):
    indices = rest["indices_src"], rest["indices_dst"]
    strides = cache_src_stride_bytes, cache_dst_stride_bytes
    for source, target in zip(_pointers(ptr_src), _pointers(ptr_dst), strict=True):
        _copy(source, target, *indices, rest["element_size"], strides)


def jit_transfer_hicache_all_layer(k_ptr_dst, v_ptr_dst, k_ptr_src, v_ptr_src, **rest):
    strides = rest["kv_cache_dst_stride_bytes"], rest["kv_cache_src_stride_bytes"]
    jit_transfer_hicache_all_layer_mla(k_ptr_dst, k_ptr_src, *strides, **rest)
    jit_transfer_hicache_all_layer_mla(v_ptr_dst, v_ptr_src, *strides, **rest)


def jit_transfer_hicache_all_layer_mla_staged_lf_pf(ptr_src, src_indices, dst_indices, dst, **_):
    """It gathers on the device, and the host then queues a copy for each page."""
    with as_host_tensors():
        assert not is_on_device(dst_indices), "the host's indices are on the device"
        places = put_on_device(dst_indices.clone())
    row = dst.stride(0) * dst.element_size()
    layers = len(ptr_src)
    transfer_kv_all_layer_mla_lf_pf(ptr_src, dst, src_indices, places, row // layers, row, layers)


def jit_transfer_hicache_all_layer_staged_lf_pf(k_ptr_src, v_ptr_src, dst_k, dst_v, **rest):
    jit_transfer_hicache_all_layer_mla_staged_lf_pf(k_ptr_src, dst=dst_k, **rest)
    jit_transfer_hicache_all_layer_mla_staged_lf_pf(v_ptr_src, dst=dst_v, **rest)


KERNELS = {
    **{name: each for name, each in globals().items() if name.startswith(("transfer_", "jit_"))},
    "can_use_hicache_jit_kernel": lambda **_: True,
    "can_use_write_back_jit_kernel": lambda **_: True,
    "_is_cuda": True,
}
"""What SGLang's host pools know by these names on a GPU."""
