"""The exact model's layers, in integers modulo a prime.

Nothing rounds and nothing fades, so one stale KV slot or state changes every later token. The
served model and its oracle share these functions and differ only in where the past comes from.
"""

import numpy as np
from numpy.typing import NDArray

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
