"""Check a reply against one that used no cache: the exact model's oracle, or a cold run."""

from collections.abc import Sequence

import numpy as np

from unified_cache.cpu.exact import ExactModel, Floats
from unified_cache.tools.client import Client
from unified_cache.tools.consistency import score_cold
from unified_cache.tools.conversations import PlayedTurn

__all__ = ["matches_cold_run", "matches_oracle", "matches_oracle_logprobs"]

# The exact model's logits do not round, but the server takes their softmax in float32.
_ORACLE_TOLERANCE = 1e-5
# In float32, a real model's sums round differently from one batch shape to another.
_COLD_RUN_TOLERANCE = 1e-3


def matches_oracle(model: ExactModel, turn: PlayedTurn) -> bool:
    """Whether the reply is greedy, and has the right logprobs if it has any, under `model`.

    Where the top logits tie, any of them is right. SGLang takes the first in a batch of greedy
    requests, but leaves the choice to a sort when another request in the batch samples.
    """
    reply = turn.reply
    logits = model.logits(turn.prompt + reply.output_ids[:-1])[len(turn.prompt) - 1 :]
    if not reply.output_ids or not 0 <= reply.output_ids[-1] < model.vocab_size:
        return False
    if (_pick(logits, reply.output_ids) < logits.max(axis=1)).any():
        return False
    return not reply.logprobs or _has_logprobs(logits, reply.output_ids, reply.logprobs)


def matches_oracle_logprobs(
    model: ExactModel, context: Sequence[int], tokens: Sequence[int], logprobs: Sequence[float]
) -> bool:
    """Whether `model` gives these logprobs to the tokens after `context`, whoever chose them."""
    logits = model.logits([*context, *tokens])[len(context) - 1 : -1]
    return _has_logprobs(logits, tokens, logprobs)


def _has_logprobs(logits: Floats, tokens: Sequence[int], logprobs: Sequence[float]) -> bool:
    expected = _pick(logits, tokens) - np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    is_whole = len(logprobs) == len(tokens)
    return is_whole and bool(np.allclose(logprobs, expected, rtol=0, atol=_ORACLE_TOLERANCE))


def _pick(logits: Floats, tokens: Sequence[int]) -> Floats:
    return logits[np.arange(len(tokens)), list(tokens)]


def matches_cold_run(client: Client, turn: PlayedTurn) -> bool:
    """Whether the server gives the reply the same logprobs when it finds nothing in its cache."""
    return distance_from_cold_run(client, turn) <= _COLD_RUN_TOLERANCE


def distance_from_cold_run(client: Client, turn: PlayedTurn) -> float:
    """That of the worst logprob. It is infinite rather than NaN, which `max` would skip."""
    if not turn.reply.logprobs:
        raise ValueError("This turn has no logprobs to compare. Play it with logprobs=True.")
    cold = score_cold(client, turn).logprobs
    distance = np.abs(np.array(turn.reply.logprobs, float) - np.array(cold, float)).max()
    return float(distance if np.isfinite(distance) else np.inf)
