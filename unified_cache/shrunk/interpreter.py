"""Fills the gaps in Triton's interpreter that SGLang's kernels fall into."""

import ast
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import FunctionType, SimpleNamespace

import triton.language as tl
from triton.language.extra import cuda, libdevice

from unified_cache.engine import patching
from unified_cache.engine.objects import SglangObject

_INTERPRETER = "triton.runtime.interpreter"


def _call(name: str, *args: object, **options: object) -> SglangObject:
    """Look the function up only now, since the interpreter replaces it at the first launch."""
    return getattr(tl, name)(*args, **options)


def _patched_once(patch: Callable[[FunctionType], object]) -> Callable[[FunctionType], object]:
    """The interpreter would patch the language for each call, which takes most of its time."""
    done: set[int] = set()
    for_good = SimpleNamespace(restore=lambda: None)

    def patch_once(kernel: FunctionType) -> object:
        names = kernel.__globals__
        if id(names) not in done:
            done.add(id(names))
            if not names["__name__"].startswith("triton"):
                # A name such as `exp = tl.exp` still holds the compiler's function.
                names |= {
                    name: partial(_call, value.__name__)
                    for name, value in names.items()
                    if isinstance(value, FunctionType) and tl.core.is_builtin(value)
                }
            patch(kernel)
        return for_good

    return patch_once


class _Index(int):
    """A loop's index, which the compiler would make a tensor."""

    def to(self, dtype: SglangObject) -> SglangObject:
        return tl.full((), int(self), dtype)


def _with_indices(rewriter: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        names = (ast.Name(name, ast.Load()) for name in ("map", "_Index"))
        loop.iter = ast.Call(next(names), [next(names), loop.iter], [])
    return rewriter.generic_visit(loop)


def _first_choice(run: Callable[..., object]) -> Callable[..., object]:
    """There is no GPU to time the other choices on."""

    def run_first(tuner: SglangObject, *args: object, **options: object) -> object:
        tuner.configs = tuner.configs[:1]
        return run(tuner, *args, **options)

    return run_first


def _remembered(convert: Callable[[SglangObject], object]) -> Callable[[SglangObject], object]:
    known: dict[str, object] = {}

    def look_up(dtype: SglangObject) -> object:
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, convert(dtype))

    return look_up


def _typed_by_result(operate: Callable[..., SglangObject]) -> Callable[..., SglangObject]:
    """A comparison's result is given its operands' type, and Triton 3.9 refuses that in a mask."""

    def operate_and_type(*args: object) -> SglangObject:
        result = operate(*args)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    return operate_and_type


@cache
def install() -> None:
    # These two are for speed. Triton itself checks for overflow only when debugging.
    patching.wrap(f"{_INTERPRETER}._get_np_dtype", _remembered)
    semantic = "triton.language.semantic.TritonSemantic"
    patching.replace(f"{semantic}.binary_op_sanitize_overflow_impl", lambda *_: None)
    patching.wrap(f"{_INTERPRETER}._patch_lang", _patched_once)
    patching.wrap(f"{_INTERPRETER}.InterpreterBuilder.binary_op", _typed_by_result)
    patching.wrap("triton.runtime.autotuner.Autotuner.run", _first_choice)
    module = import_module(_INTERPRETER)
    vars(module)["_Index"] = _Index  # it gives its own globals to each kernel
    module.ASTTransformer.visit_For = _with_indices
    # libdevice is CUDA's, and does nothing under the interpreter.
    for name in "exp", "exp2", "log", "log2", "rsqrt", "sqrt":
        setattr(libdevice, name, partial(_call, name))
    for name in "gdc_wait", "gdc_launch_dependents":  # these let a GPU overlap two kernels
        setattr(cuda, name, lambda: None)
    libdevice.log1p = lambda x: tl.log(1 + x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
