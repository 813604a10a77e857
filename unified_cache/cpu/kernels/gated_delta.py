"""Qwen3.5's gated delta rule, in place of its Triton kernels.

Only the arithmetic is replaced: SGLang's back end still chooses every slot and snapshot. Prefill
and decode run the same recurrence, a token at a time, so they agree to the bit.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from unified_cache.cpu.kernels.transformer import by_row
from unified_cache.engine import patching
from unified_cache.engine.objects import Layer

_CHUNK_TOKENS = 64  # SGLang expects the state at the start of each of its kernel's chunks
_NORM_EPSILON = 1e-6


def _convolve(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve one request's tokens, and update its `history` (channels by taps) in place."""
    padded = torch.cat([history.T.to(x.dtype), x])
    history.copy_(padded[len(x) :].T)
    total = torch.zeros_like(x) if bias is None else bias
    for tap, tap_weight in enumerate(weight.T):
        total = total + tap_weight * padded[tap : tap + len(x)]
    return by_row(functional.silu, total.contiguous())


def _convolve_prefill(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: object,
) -> Tensor:
    conv_states[cache_indices[~has_initial_state]] = 0
    requests = zip(cache_indices.tolist(), x.T.split(query_start_loc.diff().tolist()), strict=True)
    return torch.cat(
        [_convolve(part, conv_states[slot], weight, bias) for slot, part in requests]
    ).T


def _convolve_decode(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    *,
    conv_state_indices: Tensor,
) -> Tensor:
    requests = zip(conv_state_indices.tolist(), x.split(1), strict=True)
    return torch.cat([_convolve(part, conv_states[slot], weight, bias) for slot, part in requests])


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's log decay and its write strength."""
    log_decay = -log_rate.float().exp() * by_row(functional.softplus, a.float() + dt_bias)
    return log_decay[None], by_row(torch.sigmoid, b.float())[None]


def _unit_heads(x: Tensor, heads: int) -> Tensor:
    x = x.float().contiguous()
    x = x / (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).sqrt()
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _prefill(
    kernel: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: object,
) -> tuple[Tensor, None, Tensor]:
    heads = v.shape[2]
    queries = _unit_heads(q[0], heads)[:, :, None] * q.shape[-1] ** -0.5
    keys = _unit_heads(k[0], heads)[:, :, None]
    decays, strengths = by_row(torch.exp, g[0])[..., None, None], beta[0, ..., None]
    output = v.new_empty(v.shape)
    chunk_start_states = []
    spans = pairwise(query_start_loc.tolist())
    for slot, (start, end) in zip(cache_indices.tolist(), spans, strict=True):
        state = ssm_states[slot].to(torch.float32, copy=True)  # heads, values, keys
        for token in range(start, end):
            if (token - start) % _CHUNK_TOKENS == 0:
                chunk_start_states.append(state)
            state = state * decays[token]
            error = v[0, token] - (state * keys[token]).sum(-1)
            state = state + (error * strengths[token])[..., None] * keys[token]
            output[0, token] = (state * queries[token]).sum(-1)
        ssm_states[slot] = state
    return output, None, torch.stack(chunk_start_states)[None]


def _decode(
    kernel: object, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **options: Tensor
) -> Tensor:
    gates = _gates(options["A_log"], a, b, options["dt_bias"])
    return _prefill(kernel, q, k, v, *gates, **options)[0]


def _snapshot_all_layers(
    conv: Tensor,
    states: Tensor,
    slots: Tensor,
    tracked: Tensor,
    targets: Tensor,
    *_: object,
    **__: object,
) -> None:
    for pool in (conv, states):
        pool[:, targets[tracked]] = pool[:, slots[tracked]]


def _split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_size + value_heads * value_size], dim=1)
    return qkv, z.reshape(-1, value_heads, value_size), *ba.chunk(2, dim=1)


def _gate_attention(x: Tensor, gate: Tensor, **_: object) -> Tensor:
    return x * by_row(torch.sigmoid, gate.reshape(x.shape))


def _gated_norm(norm: Layer, x: Tensor, gate: Tensor) -> Tensor:
    normal = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return normal * norm.weight * by_row(functional.silu, gate)


def install() -> None:
    attention = "sglang.srt.layers.attention"
    kernel = f"{attention}.linear.kernels.gdn_triton.TritonGDNKernel"
    model = "sglang.srt.models.qwen3_5"
    replacements = {
        f"{attention}.linear.gdn_backend.causal_conv1d_fn": _convolve_prefill,
        f"{attention}.linear.gdn_backend.causal_conv1d_update": _convolve_decode,
        f"{attention}.linear.gdn_backend.fused_gdn_gating": _gates,
        f"{attention}.hybrid_linear_attn_backend.track_mamba_states_all_layers": (
            _snapshot_all_layers
        ),
        f"{kernel}.extend": _prefill,
        f"{kernel}.decode": _decode,
        f"{kernel}.supports_packed_decode": False,
        f"{model}.fused_qkvzba_split_reshape_cat_contiguous": _split_projections,
        f"{model}.fused_sigmoid_mul": _gate_attention,
        "sglang.kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": _gated_norm,
    }
    for target, value in replacements.items():
        patching.replace(target, value)
