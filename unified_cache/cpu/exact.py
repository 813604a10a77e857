"""The built-in exact model and its cache-free oracle. Imports neither SGLang nor torch.

The layers compute in integers modulo a prime. Nothing rounds and nothing fades, so one stale KV
slot or state changes every later token. The served model (`models/exact_and_draft.py`) and the
oracle share these layers, and differ only in where the past comes from.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MODEL_TYPE = "unified_cache_exact"
ARCHITECTURE = "UnifiedCacheExactForCausalLM"
DRAFT_ARCHITECTURE = "UnifiedCacheExactDraftForCausalLM"
DRAFT_ERRS_AFTER = 5
"""The draft guesses right, except after a token that is a multiple of this."""

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

PRIME = 251  # every residue is exact even in bfloat16, the default type of a convolution state
WIDTH = 16
CONV_TAPS = (7, 5, 3, 1)
CONV_HISTORY = len(CONV_TAPS) - 1

# RandomState's stream, unlike Generator's, is the same in every numpy release.
_random = np.random.RandomState(0)
_SUBSTITUTION = _random.permutation(PRIME)
_MIXING = _random.randint(1, PRIME, (WIDTH, WIDTH))
_STATE_GAIN = _random.randint(2, PRIME, WIDTH)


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

    def logits(self, ids: Sequence[int]) -> Floats:
        """Return the logits after each token, computed from the tokens alone."""
        return self.hidden_states(ids) @ token_tables(self.vocab_size)[1].T

    def hidden_states(self, ids: Sequence[int]) -> Floats:
        """Return what the output head is given after each token."""
        if len(ids) == 0 or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise ValueError(f"Give one or more token ids from 0 to {self.vocab_size - 1}.")
        x = token_tables(self.vocab_size)[0][np.asarray(ids)]
        for kind in self.pattern:
            if kind == "M":
                blank = np.zeros((CONV_HISTORY, WIDTH), np.int64)
                mixed, _ = recur(x, history=blank, state=blank[0])
            else:
                keys, values = keys_and_values(x, np.arange(len(ids)))
                window = self.window if kind == "S" else None
                mixed = attend(keys, values, 0, len(ids), window)
            x = scramble(x + mixed)
        return head_input(x)


def _save(model: ExactModel, folder: str | PathLike[str], **overrides: object) -> Path:
    config = {
        "model_type": MODEL_TYPE,
        "architectures": [ARCHITECTURE],
        "pattern": model.pattern,
        "sliding_window": model.window if "S" in model.pattern else None,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.context_length,
        "mamba_chunk_size": model.mamba_chunk_size,
        "hidden_size": WIDTH,
        "head_dim": WIDTH,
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


# The layers' arithmetic


def token_tables(vocab_size: int) -> tuple[Integers, Floats]:
    """Return the embedding and the output head."""
    random = np.random.RandomState(1)
    embedding = random.randint(0, PRIME, (vocab_size, WIDTH))
    head = random.randint(-64, 65, (vocab_size, WIDTH)) / 64
    return embedding, head.astype(np.float32)


def scramble(x: Integers) -> Integers:
    return _SUBSTITUTION[(x @ _MIXING) % PRIME]


def head_input(x: Integers) -> Floats:
    """Scale to short binary fractions, whose product with the head is exact in any order."""
    return ((x - PRIME // 2) / 128).astype(np.float32)


def recur(x: Integers, history: Integers, state: Integers) -> tuple[Integers, Integers]:
    """Return the state after each token, and the inputs that the next call needs as history."""
    padded = np.concatenate([history, x])
    taps = [tap * padded[i : i + len(x)] for i, tap in enumerate(CONV_TAPS)]
    states = np.empty_like(x)
    for position, update in enumerate(scramble(np.sum(taps, axis=0))):
        states[position] = state = (state * _STATE_GAIN + update) % PRIME
    return states, padded[-CONV_HISTORY:]


def keys_and_values(x: Integers, positions: Integers) -> tuple[Integers, Integers]:
    keys = scramble(x + positions[:, None])
    return keys, scramble(keys)


def attend(
    keys: Integers, values: Integers, start: int, queries: int, window: int | None
) -> Integers:
    """Return the outputs of the last `queries` tokens, given KV from position `start` on.

    A token sees itself and `window` tokens before it. Weights depend on position, so swapped
    slots show too.
    """
    weights = 1 + np.arange(start, start + len(keys)) % (PRIME - 1)
    totals = np.zeros((len(keys) + 1, WIDTH), np.int64)
    np.cumsum((keys + 3 * values) * weights[:, None], axis=0, out=totals[1:])
    rows = np.arange(len(keys) - queries, len(keys))
    unseen = 0 if window is None else totals[np.maximum(rows - window, 0)]
    return (totals[rows + 1] - unseen) % PRIME
