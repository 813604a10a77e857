"""The kernels with which SGLang's host tier copies by default, on raw pointers as theirs are.

In their names, `lf` is the device's layout, with a buffer for each layer. `pf` is the host's, in
which a slot's layers lie together. An `mla` kernel copies one buffer, and not keys and values.
"""

import ctypes

import torch

from support.cuda import findings, streams
from support.cuda.tensors import as_host_tensors, is_on_device


def _copy(source, target, src_indices, dst_indices, size, strides):
    with as_host_tensors():
        for indices in src_indices, dst_indices:
            assert indices.dtype == torch.int64 and indices.is_contiguous(), "unfit indices"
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


def _pointers(table, count):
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


KERNELS = {name: kernel for name, kernel in dict(globals()).items() if name.startswith("transfer_")}
