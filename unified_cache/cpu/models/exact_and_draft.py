"""The exact model and its EAGLE draft as SGLang serves them, with their past in its pools."""

from itertools import pairwise

import numpy as np
import torch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from unified_cache.cpu import exact
from unified_cache.cpu.exact import DRAFT_ERRS_AFTER, WIDTH, ExactModel, Integers
from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.cpu.release import release
from unified_cache.engine.objects import Batch, SglangObject


def _integers(tensor: Tensor) -> Integers:
    return tensor.long().numpy()


class ExactAttention(RadixAttention):
    def __init__(self, layer_id: int, window: int) -> None:
        super().__init__(1, WIDTH, 1.0, 1, layer_id, sliding_window_size=window)

    def run(self, x: Integers, positions: Tensor, batch: Batch) -> Integers:
        pair = exact.keys_and_values(x, _integers(positions))
        keys, values = (torch.from_numpy(part).float() for part in pair)
        return _integers(self(keys, keys, values, batch))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: int, window: int | None
    ) -> Tensor:
        """Stand in for softmax attention in the reference back end."""
        past = _integers(keys[:, 0]), _integers(values[:, 0])
        return torch.from_numpy(exact.attend(*past, start, len(queries), window))[:, None]


class ExactMambaBackend(MambaAttnBackendBase):
    """SGLang's metadata chooses the slots and snapshot positions; only the arithmetic is ours."""

    supports_request_scratch = True  # shared memory asks for this before it allows drafts

    def __init__(self, runner: SglangObject) -> None:
        super().__init__(runner)
        self.conv_states_shape = (WIDTH, exact.CONV_HISTORY)  # SGLang reads only the last

    def run(self, layer_id: int, x: Integers, batch: Batch) -> Integers:
        metadata = self.forward_metadata
        cache = release().state_layer(self, layer_id)
        if batch.forward_mode.is_target_verify():
            return self._verify(cache, x.reshape(batch.batch_size, -1, WIDTH))
        conv, states, slots = cache.conv[0], cache.temporal, metadata.mamba_cache_indices
        output = torch.zeros(x.shape, dtype=states.dtype)
        chunk_start_states = []
        spans = pairwise(metadata.query_start_loc.tolist())
        for slot, (start, end) in zip(slots.tolist(), spans, strict=True):
            initial = states[slot].flatten()
            after, history = exact.recur(x[start:end], _integers(conv[slot].T), _integers(initial))
            output[start:end] = torch.from_numpy(after)
            before = torch.cat([initial[None], output[start : end - 1]])
            chunk_start_states.append(before[:: self.mamba_chunk_size])
            conv[slot] = torch.from_numpy(history).T
            states[slot] = output[end - 1].view(-1, 1, 1)

        if metadata.has_mamba_track_mask:
            tracked = batch.mamba_track_mask
            snapshots = metadata.mamba_track_indices[tracked]
            if batch.forward_mode.is_decode():
                conv[snapshots], states[snapshots] = conv[slots[tracked]], states[slots[tracked]]
            else:
                histories = torch.from_numpy(x)[metadata.track_conv_indices]
                conv[snapshots] = histories.transpose(1, 2).to(conv.dtype)
                chunks = torch.cat(chunk_start_states)[None, :, :, None, None]
                self._track_mamba_state_extend(batch, chunks, states, metadata)
        return _integers(output)

    def _verify(self, cache: SglangObject, guesses: Integers) -> Integers:
        """Leave the state after each guess in SGLang's scratch, from which it commits one."""
        slots, outputs = self.forward_metadata.mamba_cache_indices, []
        rows = getattr(self.forward_metadata, "verify_scratch_rows", None)
        for position, (slot, chain) in enumerate(zip(slots.tolist(), guesses, strict=True)):
            row = position if rows is None else rows[position]
            history, state = _integers(cache.conv[0][slot].T), _integers(cache.temporal[slot])
            for step, guess in enumerate(chain):
                (state,), history = exact.recur(guess[None], history, state.flatten())
                cache.intermediate_ssm[row, step] = torch.from_numpy(state).view(-1, 1, 1)
                cache.intermediate_conv_window[0][row, step] = torch.from_numpy(history).T
                outputs.append(state)
        return np.stack(outputs)


class UnifiedCacheExactForCausalLM(torch.nn.Module):
    def __init__(self, config: ExactConfig, quant_config: object = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.embedding, head = exact.token_tables(config.vocab_size)
        self.lm_head = torch.nn.Module()
        # Not a Parameter, which the dummy loader would fill with noise.
        # Every rank gives a share of the logits, so a wrong slot on any of them shows.
        ranks = get_parallel()
        self.lm_head.weight = torch.from_numpy(head).chunk(ranks.tp_size)[ranks.tp_rank]
        self.start_layer, self.end_layer = get_pp_indices(
            config.num_hidden_layers, ranks.pp_rank, ranks.pp_size
        )
        self.logits_processor = LogitsProcessor(config)
        self.attention = {
            layer: ExactAttention(layer, config.sliding_window if kind == "S" else -1)
            for layer, kind in config.letters
            if kind != "M"
        }

    def get_attention_sliding_window_size(self) -> int | None:
        return self.config.sliding_window

    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.embedding), self.lm_head.weight

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Batch,
        pp_proxy_tensors: PPProxyTensors = None,
        **_: object,
    ) -> SglangObject:
        if self.start_layer:
            x = _integers(pp_proxy_tensors["hidden_states"])
        else:
            x = self.embedding[input_ids.numpy()]
        for layer, kind in self.config.letters:
            if forward_batch.forward_mode.is_idle() or not len(x):
                break
            if not self.start_layer <= layer < self.end_layer:
                continue
            if kind == "M":
                mixed = get_attn_backend().linear_attn_backend.run(layer, x, forward_batch)
            else:
                mixed = self.attention[layer].run(x, positions, forward_batch)
            x = exact.scramble(x + mixed)
        if self.end_layer < self.config.num_hidden_layers:
            return PPProxyTensors({"hidden_states": torch.from_numpy(x).float()})
        hidden = torch.from_numpy(exact.head_input(x))
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: object) -> None:
        """The weights are computed, so there is nothing to load."""


class Recall(RadixAttention):
    """The draft's attention: rebuilds the text from its KV, and runs the oracle on it."""

    def __init__(self, target: ExactModel) -> None:
        super().__init__(1, WIDTH, 1.0, 1, 0)
        self._target = target
        # EAGLE shows a draft the first token only through the target's hidden state.
        self._first_tokens = {
            target.hidden_states([token]).tobytes(): token for token in range(target.vocab_size)
        }

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
        first = self._first_tokens.get(values[0, 0].float().numpy().tobytes(), 0)
        hidden = self._target.hidden_states([first, *keys[:, 0, 0].long().tolist()])
        return torch.from_numpy(hidden[-len(queries) :, None])


class UnifiedCacheExactDraftForCausalLM(torch.nn.Module):
    """A draft whose guesses are known beforehand.

    Its one layer stores what EAGLE gives it at each position: the next token, and the target's
    hidden state. It reads the whole text back from there and asks the oracle. So one stale slot of
    the draft's KV spoils every later guess, and shows in the number of tokens accepted.
    """

    def __init__(self, config: ExactConfig, quant_config: object = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.recall = Recall(ExactModel(**config.target))
        self.lm_head = torch.nn.Module()
        self.logits_processor = LogitsProcessor(config)

    def set_embed_and_head(self, embedding: Tensor, head: Tensor) -> None:
        self.lm_head.weight = head

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Batch, **_: object
    ) -> SglangObject:
        tokens = input_ids[:, None].repeat(1, WIDTH).float()
        hidden = self.recall(tokens, tokens, forward_batch.spec_info.hidden_states, forward_batch)
        hidden = torch.where(tokens % DRAFT_ERRS_AFTER == 0, -hidden, hidden)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: object) -> None:
        """The weights are computed, so there is nothing to load."""


EntryClass = [UnifiedCacheExactForCausalLM, UnifiedCacheExactDraftForCausalLM]
