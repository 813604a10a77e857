"""A forward pass for sparse attention, as in DeepSeek V3.2 and V4, on the model's real pools.

SGLang has only CUDA kernels for it. This pass writes a hash of each token's prefix to every page
that those would write, and reads back all that they could read. The logits are drawn from the sum,
so one stale or missing cell changes them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.registry import ModelRegistry
from torch import Tensor

from unified_cache.engine.objects import Batch, SglangObject

Hashes = NDArray[np.int64]

_MODULUS = (1 << 31) - 1
_FEATURES = 16


def _mix(values: Hashes, salt: Hashes | int) -> Hashes:
    mixed = (values % _MODULUS * 48_271 + salt * 69_621 + 1) % _MODULUS
    return mixed * mixed % _MODULUS


class _Store(NamedTuple):
    """A buffer of a pool, as the request at hand sees it."""

    buffer: Tensor
    cells_per_row: int
    cells: Tensor
    """The cell for each of the request's positions."""
    every: int = 1
    """Only the last of every so many tokens has a cell."""
    reach: int | None = None
    """How many earlier tokens a token reads, if not all."""

    def read(self, positions: Hashes) -> Hashes:
        """A cell's words are all alike. If not, this gives a hash that no token has."""
        words = self._words()[self._index(positions)].cpu().numpy().astype(np.int64)
        return words[:, 0] + (words != words[:, :1]).sum(1)

    def write(self, positions: Hashes, hashes: Hashes) -> None:
        # In a ring, a later position takes over an earlier one's cell.
        cells = self.cells[torch.from_numpy(positions)].tolist()
        last = list({cell: at for at, cell in enumerate(cells)}.values())
        values = torch.from_numpy(hashes[last]).to(self.buffer.device, torch.int32)
        self._words()[self._index(positions[last])] = values[:, None]

    def _words(self) -> Tensor:
        words = self.buffer.view(len(self.buffer), -1).view(torch.int32)
        width = words.shape[1] // self.cells_per_row
        return words[:, : width * self.cells_per_row].unflatten(1, (self.cells_per_row, width))

    def _index(self, positions: Hashes) -> tuple[Tensor, Tensor]:
        cells = self.cells[torch.from_numpy(positions)].to(self.buffer.device)
        return cells // self.cells_per_row, cells % self.cells_per_row


def _stores(pool: SglangObject, slots: Tensor, window: int) -> Iterator[_Store]:
    """The first has a cell for each token."""
    page, full = pool.page_size, slots.cpu()
    if not hasattr(pool, "kv_pools"):
        yield from (_Store(buffer, 1, full) for buffer in pool.kv_buffer)
        yield from (
            _Store(each, page, full) for each in pool.index_k_with_scale_buffer if len(each)
        )
        return
    in_window = pool.translate_loc_from_full_to_swa(slots).long().cpu()
    for buffer in pool.swa_kv_pool.kv_buffer:
        yield _Store(buffer, pool.swa_kv_pool.page_size, in_window, reach=window - 1)
    for ratio, compressed in pool.kv_pools.items():
        for buffer in compressed.kv_buffer if compressed else ():
            yield _Store(buffer, page // ratio, full // ratio, every=ratio)
    for ratio, index in pool.index_pools.items():
        for buffer in index.index_k_with_scale_buffer:
            yield _Store(buffer, page // ratio, full // ratio, every=ratio)
    # A compressor keeps the tokens of its last group. Where groups do not overlap, SGLang keeps
    # those with the request, since a hit always ends between two groups.
    for states in *pool.compress_state_pools, *pool.indexer_compress_state_pools:
        if states is not None and not states.request_scoped:
            cells = states.translate_from_swa_loc_to_state_loc(in_window.clone())
            yield _Store(states.kv_score_buffer.kv_score, 1, cells, reach=states.ratio)


def _extend(stores: list[_Store], tokens: Hashes, start: int) -> Hashes:
    """Write the new tokens' cells, and return for each a sum of all that it reads."""
    new = np.arange(start, start + len(tokens))
    before = stores[0].read(np.array([start - 1]))[0] if start else 0
    prefixes = (before + _mix(tokens, new).cumsum()) % _MODULUS
    sums = np.zeros_like(prefixes)
    for number, store in enumerate(stores):
        reach = new[-1] if store.reach is None else store.reach
        positions = np.arange(max(start - reach, 0), new[-1] + 1)
        positions = positions[(positions + 1) % store.every == 0]
        old, fresh = positions[positions < start], positions[positions >= start]
        written = (prefixes[fresh - start] + number) % _MODULUS
        found = np.concatenate([store.read(old), written])
        store.write(fresh, written)
        totals = np.concatenate([[0], _mix(found, positions).cumsum()])
        first, last = positions.searchsorted(new - reach), positions.searchsorted(new, "right")
        sums += totals[last] - totals[first]
    return sums


class _Attention(TorchNativeAttnBackend):
    """It only holds the pools for `_Model`."""

    def init_forward_metadata(self, batch: Batch) -> None:
        pass


class _Model(torch.nn.Module):
    def __init__(self, config: SglangObject, **_: object) -> None:
        super().__init__()
        self.config, self.start_layer, self.end_layer = config, 0, config.num_hidden_layers
        self.lm_head = torch.nn.Linear(_FEATURES, config.vocab_size, False, dtype=torch.float32)
        self.logits_processor = LogitsProcessor(config)

    def load_weights(self, weights: object) -> None:
        """SGLang asks for this method. `weights.fill` does its job."""

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, batch: Batch, **_: object) -> object:
        backend, window = get_attn_backend(), getattr(self.config, "sliding_window", 0)
        pool, rows = backend.token_to_kv_pool, backend.req_to_token_pool.req_to_token
        if pool.layer_transfer_counter is not None:  # the host tier loads a layer at a time
            pool.layer_transfer_counter.wait_until(self.end_layer - 1)
        is_prefill = batch.forward_mode.is_extend()
        counts = batch.extend_seq_lens.tolist() if is_prefill else [1] * batch.batch_size
        parts = input_ids.long().cpu()[: sum(counts)].split(counts)
        features = np.zeros((len(input_ids), _FEATURES), np.float32)
        at = 0
        requests = zip(batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), parts, strict=True)
        for row, end, tokens in requests:
            stores = list(_stores(pool, rows[row, :end].long(), window))
            sums = _extend(stores, tokens.numpy(), end - len(tokens))
            drawn = _mix(_mix(sums[:, None], np.arange(_FEATURES)), 0) / _MODULUS
            features[at : at + len(sums)], at = 4 * drawn - 2, at + len(sums)
        hidden = torch.from_numpy(features).to(input_ids.device)
        return self.logits_processor(input_ids, hidden, self.lm_head, batch)


def install(architecture: str) -> None:
    ModelRegistry.models[architecture] = type(architecture, (_Model,), {})
    for name in "dsa", "dsv4":
        register_attention_backend(name)(_Attention)
