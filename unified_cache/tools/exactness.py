"""Check a played turn against an answer that no cache had a part in."""

import numpy as np

from unified_cache.cpu.exact import ExactModel
from unified_cache.tools.client import Client
from unified_cache.tools.consistency import score_cold
from unified_cache.tools.conversations import PlayedTurn

__all__ = ["matches_cold_run", "matches_oracle"]

# The exact model's logits do not round, but the server takes their softmax in float32.
_ORACLE_TOLERANCE = 1e-5
# In float32, a real model's sums round differently from one batch shape to another.
_COLD_RUN_TOLERANCE = 1e-3


def matches_oracle(model: ExactModel, turn: PlayedTurn) -> bool:
    """Whether the reply's tokens, and its logprobs if it has any, are what `model` computes."""
    reply = turn.reply
    logits = model.logits(turn.prompt + reply.output_ids[:-1])[len(turn.prompt) - 1 :]
    if logits.argmax(axis=1).tolist() != reply.output_ids:
        return False
    if not reply.logprobs:
        return True
    expected = logits.max(axis=1) - np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    return bool(np.allclose(reply.logprobs, expected, rtol=0, atol=_ORACLE_TOLERANCE))


def matches_cold_run(client: Client, turn: PlayedTurn) -> bool:
    """Whether the server gives the reply the same logprobs when it finds nothing in its cache."""
    if not turn.reply.logprobs:
        raise ValueError("This turn has no logprobs to compare. Play it with logprobs=True.")
    cold = score_cold(client, turn)
    return bool(np.allclose(turn.reply.logprobs, cold.logprobs, rtol=0, atol=_COLD_RUN_TOLERANCE))
