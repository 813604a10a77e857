"""Host tensors that say they are on cuda:0, and the calls on them that a GPU would make costly.

A storage is marked when it is made for the device, and whatever is computed from it is marked too.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from support.cuda import findings, streams
from support.cuda.findings import BLOCKING_UPLOAD, DEVICE_MIX_UP, HOST_SYNC

CUDA = torch.device("cuda", 0)
as_host_tensors = torch._C.DisableTorchFunction
"""In this block every tensor is the host tensor that it really is."""

_ONLY_METADATA = frozenset(
    """size dim numel stride is_contiguous data_ptr element_size untyped_storage storage_offset
    is_floating_point __len__ __hash__ __set__ __repr__ __format__ __setstate__ __deepcopy__
    _has_compatible_shallow_copy_type _parse_to view_as expand_as reshape_as""".split()  # noqa: SIM905
)
# The result, or its size, depends on the values.
_READ_ON_THE_HOST = frozenset(
    """item tolist __bool__ __int__ __float__ __index__ __contains__ is_nonzero equal allclose
    nonzero argwhere unique unique_consecutive masked_select bincount""".split()  # noqa: SIM905
)


def is_on_device(tensor):
    try:
        return hasattr(tensor.untyped_storage(), "on_device")
    except RuntimeError:  # it has no storage
        return False


def put_on_device(result):
    for tensor in tensors_in([result]):
        tensor.untyped_storage().on_device = True
    return result


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            found += tensors_in(value)
        elif isinstance(value, tuple):
            found += tensors_in(value[1:])
    return found


def _names_the_device(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _sync(call):
    findings.note(HOST_SYNC, call)
    streams.current().synchronize()


def _upload(call):
    findings.note(BLOCKING_UPLOAD, call)


class Device(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _ONLY_METADATA:
            return function(*args, **options)
        if handler := _HANDLERS.get(name):
            return handler(function, *args, **options)
        device = options.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if options.get("pin_memory"):
            options = options | {"pin_memory": False}
        if device is not None and str(device) != "meta":
            return _create(function, name, args, options, _names_the_device(device))
        return _compute(function, name, args, options)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and is_on_device(tensor):
        return CUDA if name == "device" else name == "is_cuda"
    return getter(tensor)


def _create(function, name, args, options, on_device):
    if name in ("tensor", "as_tensor"):
        source = args[0] if args else options["data"]
        is_tensor = isinstance(source, Tensor)
        comes_from_device = any(map(is_on_device, tensors_in([source])))
        if comes_from_device and not (is_tensor and on_device):
            _sync(name)
        if on_device != (is_tensor and comes_from_device):
            result = function(*args, **options | {"device": "cpu"}).clone()
            if on_device and result.numel():
                _upload(name)
            return put_on_device(result) if on_device else result
    result = function(*args, **options | {"device": "cpu"})
    return put_on_device(result) if on_device else result


def _compute(function, name, args, options):
    tensors = tensors_in([*args, *options.values()])
    on_host = [tensor for tensor in tensors if not is_on_device(tensor)]
    if len(on_host) == len(tensors):
        return function(*args, **options)
    sizes_unknown = name == "repeat_interleave" and len(tensors) > 1
    if name in ("numpy", "__array__") or any(tensor.dim() for tensor in on_host):
        findings.note(DEVICE_MIX_UP, name)
        result = function(*args, **options)
        is_in_place = any(result is tensor for tensor in on_host)
        return result if is_in_place else put_on_device(result)
    if (
        name in _READ_ON_THE_HOST
        or (name == "where" and len(args) == 1)
        or (sizes_unknown and options.get("output_size") is None)
    ):
        _sync(name)
    if name in ("index_copy_", "index_fill_", "index_select") and args[1] == 0:
        streams.touch_tensor(args[0], args[2], writes=name != "index_select")
    elif name in ("zero_", "fill_"):
        streams.touch_tensor(args[0], ..., writes=True)
    return put_on_device(function(*args, **options))


def _move(function, tensor, *args, **options):
    """`to`, `cuda`, `cpu` and `type_as`."""
    name, was_on_device = function.__name__, is_on_device(tensor)
    copies, dtype, is_async = options.pop("copy", False), None, options.get("non_blocking")
    if args and isinstance(args[0], Tensor):
        on_device, dtype = is_on_device(args[0]), args[0].dtype
    elif name == "to":
        device, dtype, is_async, _ = torch._C._nn._parse_to(*args, **options)
        if str(device) == "meta":
            return function(tensor, *args, **options)
        on_device = was_on_device if device is None else device.type == "cuda"
    else:
        on_device = name == "cuda"
    if on_device != was_on_device and tensor.numel() and not is_async:
        (_upload if on_device else _sync)(name)
    result = tensor.to(dtype or tensor.dtype, copy=copies or on_device != was_on_device)
    return put_on_device(result) if on_device else result


def _copy(function, target, source, non_blocking=False):
    if isinstance(source, Tensor):
        if is_on_device(target) != is_on_device(source) and target.numel() and not non_blocking:
            (_upload if is_on_device(target) else _sync)("copy_")
        streams.touch_tensor(source, ..., writes=False)
    streams.touch_tensor(target, ..., writes=True)
    return function(target, source)


def _index(function, tensor, index, *value, **options):
    """Reading or writing by index, where host and device may meet in some ways but not others."""
    name, parts = function.__name__, index if isinstance(index, tuple) else (index,)
    indices = tensors_in(parts)
    given = value[0] if value and isinstance(value[0], Tensor) else None
    scatters = any(each.dim() for each in indices)
    if any(is_on_device(each) and not each.dim() for each in indices):
        _sync(f"{name} by a scalar on the device")
    if not is_on_device(tensor):
        if any(is_on_device(each) and each.dim() for each in indices):
            findings.note(DEVICE_MIX_UP, f"{name} of a host tensor by a device index")
        elif given is not None and is_on_device(given):
            if scatters and given.dim():
                findings.note(DEVICE_MIX_UP, f"{name} of a device value")
            else:
                _sync(name)
        return function(tensor, index, *value, **options)

    from_host = (each for each in indices if each.dim() and not is_on_device(each))
    if any(each.numel() for each in from_host) or any(isinstance(each, list) for each in parts):
        _upload(f"{name} by a host index")
    has_mask = any(each.dtype == torch.bool and is_on_device(each) for each in indices)
    if has_mask and (given is not None or not value):
        _sync(f"{name} by a mask")
    if value and given is None and scatters and not has_mask:
        _upload(f"{name} of a number")
    if given is not None and given.dim() and not is_on_device(given):
        findings.note(DEVICE_MIX_UP if scatters else BLOCKING_UPLOAD, f"{name} of a host value")
    if value or scatters:  # a plain slice is a view, and reads nothing
        streams.touch_tensor(tensor, index, writes=bool(value))
    return put_on_device(function(tensor, index, *value, **options))


_HANDLERS = {
    **dict.fromkeys(("to", "cuda", "cpu", "type_as"), _move),
    **dict.fromkeys(("__getitem__", "__setitem__", "index_put_"), _index),
    "copy_": _copy,
    "get_device": lambda _, tensor: 0 if is_on_device(tensor) else -1,
    "pin_memory": lambda _, tensor, *__, **___: tensor,
}
