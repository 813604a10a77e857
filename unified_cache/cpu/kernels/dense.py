"""Matrix products and activations, one token at a time.

torch picks its blocking, and its vector or scalar code, by the shape of the input. A token in a
prefill would otherwise round differently from the same token in a decode step.
"""

from collections.abc import Callable
from functools import partial, wraps

import torch
from torch import Tensor

from unified_cache.cpu import patching

# Each function, and the position of its tokens among its arguments.
_TOKEN_ARGUMENTS = {
    "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply": 2,
    "sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head": 1,
    "sglang.srt.layers.activation.SiluAndMul.forward_native": 1,
    "sglang.srt.layers.activation.GeluAndMul.forward_native": 1,
}


def by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # The copy gives every row the same alignment, which BLAS also chooses its code by.
    return torch.cat([function(row.clone()) for row in x.split(1)])


def _token_by_token(function: Callable[..., Tensor], position: int) -> Callable[..., Tensor]:
    @wraps(function)
    def run(*args: object, out: Tensor | None = None, **options: object) -> Tensor:
        before, (tokens, *after) = args[:position], args[position:]
        result = by_row(lambda row: function(*before, row, *after, **options), tokens)
        return out.copy_(result) if out is not None and out.shape == result.shape else result

    return run


def install() -> None:
    for target, position in _TOKEN_ARGUMENTS.items():
        patching.wrap(target, partial(_token_by_token, position=position))
