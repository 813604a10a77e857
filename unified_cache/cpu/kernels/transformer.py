"""Attention, matrix products and activations, computed one token at a time.

torch picks its blocking, and its vector or scalar code, by the shape of the input. A token in a
prefill would otherwise round differently from the same token in a decode step.
"""

from collections.abc import Callable
from functools import partial, wraps

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

from unified_cache.cpu.release import release
from unified_cache.engine import patching
from unified_cache.engine.objects import Batch, Layer, SglangObject

_PADDING_ROW = 0

# Each function, and the position of its tokens among its arguments.
_TOKEN_ARGUMENTS = {
    "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply": 2,
    "sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head": 1,
    "sglang.srt.layers.activation.SiluAndMul.forward_native": 1,
    "sglang.srt.layers.activation.GeluAndMul.forward_native": 1,
}


def softmax_attention(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, window: int | None
) -> Tensor:
    """Attend one query at a time, over exactly the keys it sees, as a decode step would."""
    grouped = (queries.double() * layer.scaling).unflatten(1, (keys.shape[1], -1))
    keys, values = keys.double().permute(1, 2, 0), values.double().transpose(0, 1)
    cap = layer.logit_cap
    rows = []
    for end, query in enumerate(grouped, start=values.shape[1] - len(queries) + 1):
        first = 0 if window is None else max(0, end - 1 - window)
        scores = torch.bmm(query, keys[:, :, first:end])
        if cap:
            scores = cap * torch.tanh(scores / cap)
        rows.append(torch.bmm(scores.softmax(-1), values[:, first:end]))
    return torch.stack(rows).flatten(1, 2)


class ReferenceAttention(TorchNativeAttnBackend):
    """Replaces the reads and writes of SGLang's `torch_native` back end.

    That one reads the SWA pool with FULL slot numbers, which goes wrong once slots are recycled,
    and it does not translate the virtual slots of shared memory.
    """

    def __init__(self, runner: SglangObject) -> None:
        super().__init__(runner)
        self.runner = runner

    def init_forward_metadata(self, batch: Batch) -> None:
        """None is needed, since the batch already says where to write."""

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Layer,
        batch: Batch,
        save_kv_cache: bool = True,
    ) -> Tensor:
        if batch.forward_mode.is_target_verify():
            self._note_batch(layer, batch, [batch.spec_info.draft_token_num] * batch.batch_size)
        else:
            self._note_batch(layer, batch, batch.extend_seq_lens.tolist())
        if save_kv_cache and k is not None:
            release().store_kv(self, layer, batch, k, v)
        return super().forward_extend(q.contiguous(), k, v, layer, batch, save_kv_cache=False)

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Layer,
        batch: Batch,
        save_kv_cache: bool = True,
    ) -> Tensor:
        self._note_batch(layer, batch, [1] * batch.batch_size)
        if save_kv_cache and k is not None:
            release().store_kv(self, layer, batch, k, v)
        return super().forward_decode(q.contiguous(), k, v, layer, batch, save_kv_cache=False)

    def _note_batch(self, layer: Layer, batch: Batch, query_counts: list[int]) -> None:
        """Keep what `_attend_batch` needs, and SGLang does not pass to it."""
        self._layer, self._query_counts, self._lengths = layer, query_counts, batch.seq_lens
        if batch.spec_info is not None:  # `seq_lens` then leaves out the draft tokens
            self._lengths = batch.positions[torch.tensor(query_counts).cumsum(0) - 1] + 1

    def _attend_batch(
        self,
        queries: Tensor,
        output: Tensor,
        key_pool: Tensor,
        value_pool: Tensor,
        req_to_token: Tensor,
        rows: Tensor,
        *_: object,
        sliding_window_size: int | None,
        **__: object,
    ) -> None:
        layer, counts, window = self._layer, self._query_counts, sliding_window_size
        in_window = window is not None and self.use_sliding_window_kv_pool
        requests = zip(
            rows.tolist(),
            self._lengths.tolist(),
            queries[: sum(counts)].split(counts),
            output.zero_()[: sum(counts)].split(counts),
            strict=True,
        )
        for row, length, query, result in requests:
            if row == _PADDING_ROW:
                continue
            start = 0 if window is None else max(0, length - len(query) - window)
            slots = release().locate(self, req_to_token[row, start:length].long(), in_window)
            keys, values = key_pool[slots], value_pool[slots]
            if hasattr(layer, "attend"):
                result.copy_(layer.attend(query, keys, values, start, window))
            else:
                result.copy_(softmax_attention(layer, query, keys, values, window))

    _run_sdpa_forward_extend = _run_sdpa_forward_decode = _attend_batch


def install_attention() -> None:
    register_attention_backend("torch_native")(ReferenceAttention)


def by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # BLAS also chooses its code by alignment, which the copy makes the same for every row.
    return torch.cat([function(row.clone()) for row in x.split(1)])


def _token_by_token(function: Callable[..., Tensor], position: int) -> Callable[..., Tensor]:
    @wraps(function)
    def run(*args: object, out: Tensor | None = None, **options: object) -> Tensor:
        before, (tokens, *after) = args[:position], args[position:]
        result = by_row(lambda row: function(*before, row, *after, **options), tokens)
        return out.copy_(result) if out is not None and out.shape == result.shape else result

    return run


def install_dense() -> None:
    for target, position in _TOKEN_ARGUMENTS.items():
        patching.wrap(target, partial(_token_by_token, position=position))
