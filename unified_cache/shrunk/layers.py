"""What SGLang's layers need in order to run in float32, with no CUDA library and no processor."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType

import torch
import triton.language as tl
from sglang.kernels.fused_op import BaseFusedOp
from torch import Tensor

from unified_cache.engine import patching
from unified_cache.engine.objects import Batch, Layer, SglangObject

_ATTENTION = "sglang.srt.layers.attention"
_TRITON_ATTENTION = f"{_ATTENTION}.triton_backend"
_CONVOLUTION = "sglang.kernels.ops.mamba.causal_conv1d_triton"


def install_text_only() -> None:
    """A config comes without the files of an image processor."""
    for name in "import_processors", "get_processor_wrapper", "get_mm_processor":
        patching.replace(f"sglang.srt.managers.tokenizer_manager.{name}", lambda *_, **__: None)


def _with_the_prefills_window(plan: Callable[..., None]) -> Callable[..., None]:
    target = f"{_TRITON_ATTENTION}.update_sliding_window_buffer"
    find_window = patching.resolve(target)
    signature = inspect.signature(find_window)

    def find_wider(*args: object, **options: object) -> object:
        arguments = signature.bind(*args, **options).arguments
        arguments["sliding_window_size"] += 1
        return find_window(**arguments)

    @wraps(plan)
    def plan_wider(backend: SglangObject, batch: Batch) -> None:
        with patching.replaced({target: find_wider} if batch.forward_mode.is_decode() else {}):
            plan(backend, batch)

    return plan_wider


def install_even_windows() -> None:
    """Triton attention's decode sees one token less of a window than its prefill, with any cache.

    No reply would then match a cold prefill.
    """
    target = f"{_TRITON_ATTENTION}.TritonAttnBackend.init_forward_metadata"
    patching.wrap(target, _with_the_prefills_window)


def _also_without_gates(experts: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(layer: Layer, x: Tensor, routing: SglangObject, config: SglangObject) -> Tensor:
        if config.is_gated:
            return experts(layer, x, routing, config)
        weights, chosen = routing[0], routing[1].long()
        inner = torch.einsum("th,teih->tei", x, layer.w13_weight[chosen]).relu().square()
        return torch.einsum("tei,tehi,te->th", inner, layer.w2_weight[chosen], weights.to(x.dtype))

    return run


def _with_out_dtype(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only CUDA has the option, and only for 16 bits."""

    def run(a: Tensor, b: Tensor, out_dtype: torch.dtype = None, **options: object) -> Tensor:
        return multiply(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **options)

    return run


def _triton_if_no_torch(resolve: Callable[[BaseFusedOp], object]) -> Callable[..., object]:
    def choose(op: BaseFusedOp) -> object:
        has_no_torch = type(op).__module__ == _CONVOLUTION
        return op.forward_triton if has_no_torch else resolve(op)

    return choose


def _without_scaling(get_rope: Callable[..., Layer]) -> Callable[..., Layer]:
    return lambda *args, **options: get_rope(*args, **options | {"rope_scaling": None})


def _allow_float32(module: str) -> None:
    """Run the module again without its assertions. One refuses float32, which its kernels take."""
    loaded = import_module(module)
    spec = loaded.__spec__
    assert spec and spec.loader and spec.origin
    source = spec.loader.get_source(module)  # type: ignore[attr-defined]
    exec(compile(source, spec.origin, "exec", optimize=1), vars(loaded))


def _keep_float32(module: str) -> None:
    """Its kernels round to bfloat16 on the way, which decode's do not."""
    language = ModuleType("float32_language")
    vars(language).update(bfloat16=tl.float32, __getattr__=partial(getattr, tl))
    # The interpreter looks for the real language among a kernel's globals.
    vars(import_module(module)).update(tl=language, _language=tl)


def install_triton_only() -> None:
    """Call this once the model's module is imported."""
    patching.wrap("sglang.srt.layers.moe.fused_moe_native.moe_forward_native", _also_without_gates)
    patching.wrap("torch.mm", _with_out_dtype)
    patching.wrap(
        "sglang.kernels.fused_op.BaseFusedOp._resolve_forward_method", _triton_if_no_torch
    )
    if mixer := sys.modules.get(f"{_ATTENTION}.mamba.mamba"):
        for name in "causal_conv1d_fn", "causal_conv1d_update":
            setattr(mixer, name, patching.resolve(f"{_ATTENTION}.mamba.causal_conv1d.{name}"))
            setattr(mixer, f"{name}_triton", patching.resolve(f"{_CONVOLUTION}.{name}"))
    rule = "sglang.kernels.ops.attention.fla.chunk"
    _allow_float32(rule)
    _keep_float32(f"{rule}_intra")
    for precision in "fwd._MERGE_DOT_PRECISION", "intra.SOLVE_TRIL_DOT_PRECISION":
        patching.replace(f"{rule}_{precision}", tl.constexpr("ieee"))  # on a GPU it is TF32
    patching.replace(
        f"{_ATTENTION}.linear.kernels.gdn_triton.chunk_gated_delta_rule",
        patching.resolve(f"{rule}.chunk_gated_delta_rule"),
    )
    if mimo := sys.modules.get("sglang.srt.models.mimo_v2"):
        # transformers gives it a table for each kind of layer, which SGLang cannot take.
        patching.wrap(f"{mimo.__name__}.get_rope", _without_scaling)
    if residuals := sys.modules.get("sglang.srt.layers.attn_residual"):
        # Kimi's kernels for mixing residuals need a width that is a multiple of 1,024.
        patching.replace(f"{residuals.__name__}._mix_fused", residuals.aggregate_stream_torch)
    # Speculation has Triton kernels on its branches for Intel's GPUs.
    for module in "spec_tree", "cache_locs":
        patching.replace(f"sglang.kernels.ops.speculative.{module}._is_xpu", True)
