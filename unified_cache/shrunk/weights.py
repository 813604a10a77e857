"""Random weights under which a logprob depends on the whole context.

SGLang's own dummy weights are so small that logprobs ignore the context, and no stale slot would
show. Here every layer adds to the residual at about its own size, and states fade slowly.
"""

import re
import zlib
from functools import partial

import torch
from torch import Tensor

from unified_cache.engine import patching

_MOST_NUMBERS = 200_000_000
_ENCODER = re.compile(r"visual|vision|audio|projector")
_LOG_RATE = -5
"""A state loses e**-5 of itself at each token, so it remembers hundreds."""
_SPREAD = 0.1
_LAST_TOKEN = 4


def _values(name: str, noise: Tensor, has_draft: bool) -> Tensor:
    *_, module, leaf = f".{name}".split(".")
    # The last token then counts most, in the model and its draft, so that some guesses are right.
    if has_draft and module in ("embed_tokens", "embeddings"):
        return _LAST_TOKEN * noise
    if has_draft and module in ("fc", "eh_proj"):
        return _LAST_TOKEN * torch.eye(*noise.shape, device="cpu") + _SPREAD * noise
    if leaf == "A_log":
        return _LOG_RATE + _SPREAD * noise
    if leaf == "A":
        return -torch.exp(_LOG_RATE + _SPREAD * noise)
    if "bias" in leaf:
        return _SPREAD * noise
    if noise.dim() < 2:  # the scale of a norm, or the like
        return 1 + _SPREAD * noise
    return noise / noise.shape[-1] ** 0.5


def fill(model: torch.nn.Module, *, has_draft: bool) -> None:
    """A weight's values depend on its name alone, so every start and every rank agree."""
    weights = {name: each for name, each in model.named_parameters() if not _ENCODER.search(name)}
    if (size := sum(each.numel() for each in weights.values())) > _MOST_NUMBERS:
        raise ValueError(
            f"This model still has {size:,} parameters. Its config has sizes that cannot be shrunk."
        )
    for name, weight in weights.items():
        seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=seeded, dtype=torch.float32, device="cpu")
        if weight.is_floating_point() and torch.get_default_dtype() == torch.float32:
            weight.data = weight.data.float()  # some models fix a weight's type at 16 bits
        is_float = weight.is_floating_point()
        weight.data.copy_(_values(name, noise, has_draft) if is_float else noise > 0)
    for layer in model.modules():
        # This layer's gate sets its decay without `A_log`.
        if getattr(layer, "lower_bound", None) and hasattr(layer, "dt_bias"):
            layer.A_log.data.zero_()
            layer.dt_bias.data.fill_(_LOG_RATE - 2)


def install(has_draft: bool) -> None:
    target = "sglang.srt.model_loader.loader.initialize_dummy_weights"
    patching.replace(target, partial(fill, has_draft=has_draft))
