"""An EAGLE draft for the exact model, whose guesses are known beforehand.

Its one layer stores what EAGLE gives it at each position: the next token, and the target's hidden
state. It reads the whole text back from there and asks the oracle. So one stale slot of the draft's
KV spoils every later guess, and shows in the number of tokens accepted.
"""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from unified_cache.cpu.arithmetic import WIDTH
from unified_cache.cpu.exact import DRAFT_ERRS_AFTER, ExactModel
from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.engine.objects import Batch, SglangObject


class Recall(RadixAttention):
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


EntryClass = UnifiedCacheExactDraftForCausalLM
