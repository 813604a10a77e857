"""The built-in exact model and its cache-free oracle. Imports neither SGLang nor torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from unified_cache.cpu import arithmetic

MODEL_TYPE = "unified_cache_exact"
ARCHITECTURE = "UnifiedCacheExactForCausalLM"
DRAFT_ARCHITECTURE = "UnifiedCacheExactDraftForCausalLM"
DRAFT_ERRS_AFTER = 5
"""The draft guesses right, except after a token that is a multiple of this."""


@dataclass(frozen=True)
class ExactModel:
    """A hybrid model that computes with integers, so that its right answer is known.

    `pattern` has one letter a layer: F for full attention, S for a sliding window, M for mamba.
    A prefill can snapshot the mamba state every `mamba_chunk_size` tokens.
    """

    pattern: str = "MSFMSF"
    window: int = 32
    vocab_size: int = 512
    context_length: int = 131_072
    mamba_chunk_size: int = 16

    def __post_init__(self) -> None:
        if set(self.pattern) - set("FSM") or not set(self.pattern) & set("FS"):
            raise ValueError(
                f"Bad pattern {self.pattern!r}: write one letter a layer, F (full attention), "
                "S (sliding window) or M (mamba), with at least one F or S, as in 'MSFMSF'."
            )
        for name in ("window", "vocab_size", "context_length", "mamba_chunk_size"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write a model folder that CPU mode can serve. The weights are computed, not stored."""
        return _save(self, folder)

    def save_draft(self, folder: str | PathLike[str]) -> Path:
        """Write a folder for --speculative-draft-model-path: an EAGLE draft of this model."""
        one_layer = ExactModel("F", vocab_size=self.vocab_size, context_length=self.context_length)
        return _save(one_layer, folder, architectures=[DRAFT_ARCHITECTURE], target=asdict(self))

    def logits(self, ids: Sequence[int]) -> arithmetic.Floats:
        """Return the logits after each token, computed from the tokens alone."""
        return self.hidden_states(ids) @ arithmetic.token_tables(self.vocab_size)[1].T

    def hidden_states(self, ids: Sequence[int]) -> arithmetic.Floats:
        """Return what the output head is given after each token."""
        if len(ids) == 0 or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise ValueError(f"Give one or more token ids from 0 to {self.vocab_size - 1}.")
        x = arithmetic.token_tables(self.vocab_size)[0][np.asarray(ids)]
        for kind in self.pattern:
            if kind == "M":
                blank = np.zeros((arithmetic.CONV_HISTORY, arithmetic.WIDTH), np.int64)
                mixed, _ = arithmetic.recur(x, history=blank, state=blank[0])
            else:
                keys, values = arithmetic.keys_and_values(x, np.arange(len(ids)))
                window = self.window if kind == "S" else None
                mixed = arithmetic.attend(keys, values, 0, len(ids), window)
            x = arithmetic.scramble(x + mixed)
        return arithmetic.head_input(x)


def _save(model: ExactModel, folder: str | PathLike[str], **overrides: object) -> Path:
    config = {
        "model_type": MODEL_TYPE,
        "architectures": [ARCHITECTURE],
        "pattern": model.pattern,
        "sliding_window": model.window if "S" in model.pattern else None,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.context_length,
        "mamba_chunk_size": model.mamba_chunk_size,
        "hidden_size": arithmetic.WIDTH,
        "head_dim": arithmetic.WIDTH,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "dtype": "float32",
        "eos_token_id": 0,
        **overrides,
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config, indent=2))
    return path
