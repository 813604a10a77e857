"""Measure whether any SGLang server's logprobs depend on its prefix cache.

Each reply is decoded in the course of a conversation, and later scored by one cold prefill. Where
the turn hit nothing, that compares prefill with decode, and shows the kernels' own rounding. Where
it hit, it compares hit with cold, and whatever exceeds that rounding is the cache's doing.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from unified_cache.tools.client import Client, ClientError, Generation
from unified_cache.tools.conversations import PlayedTurn, Turn, play

__all__ = ["Comparison", "Report", "compare", "kl_divergence", "score_cold"]

T = TypeVar("T")


@dataclass(frozen=True)
class Comparison:
    turn: PlayedTurn
    kl: float
    """KL per token between the reply as it was decoded and the same reply in a cold prefill."""

    @property
    def cached_tokens(self) -> int:
        return self.turn.reply.cached_tokens


@dataclass(frozen=True)
class Report:
    requests: list[Comparison]
    """One for each turn, in the order given."""

    @property
    def cached_tokens(self) -> list[int]:
        return [request.cached_tokens for request in self.requests]

    @property
    def misses(self) -> list[Comparison]:
        return [request for request in self.requests if not request.cached_tokens]

    @property
    def hits(self) -> list[Comparison]:
        return [request for request in self.requests if request.cached_tokens]

    @property
    def prefill_vs_decode(self) -> float:
        """The worst KL of the turns that hit nothing."""
        return _worst(self.misses)

    @property
    def hit_vs_cold(self) -> float:
        """The worst KL of the turns that hit. If none did it is NaN, which fails any threshold."""
        return _worst(self.hits)


def compare(client: Client, turns: Sequence[Turn], *, concurrency: int = 4) -> Report:
    """Play the turns under a fresh cache salt, and then score every reply cold.

    Nothing is flushed, so the server may be in use. Scoring waits for the last turn, since it
    would push the conversations out of the cache.
    """
    if not turns:
        raise ValueError("There are no turns to compare. Give one or more.")
    played = list(play(client.isolated(), turns, concurrency=concurrency, logprobs=True))

    def against_cold(turn: PlayedTurn) -> Comparison:
        cold = score_cold(client, turn)
        return Comparison(turn, kl_divergence(turn.reply.logprobs, cold.logprobs))

    return Report(_in_threads(against_cold, played, concurrency))


def compare_as_misses(
    client: Client, requests: Sequence[Comparison], *, concurrency: int = 4
) -> list[Comparison]:
    """Play each one's prompt again, under a cache salt of its own."""

    def alone(request: Comparison) -> Comparison:
        turn = Turn(None, tuple(request.turn.prompt), len(request.turn.reply.output_ids))
        return compare(client, [turn], concurrency=1).requests[0]

    return _in_threads(alone, requests, concurrency)


def _in_threads(
    work: Callable[[T], Comparison], items: Iterable[T], count: int
) -> list[Comparison]:
    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(work, items))
    finally:
        # A caller that was interrupted must not wait for the requests in flight.
        pool.shutdown(wait=False, cancel_futures=True)


def score_cold(client: Client, turn: PlayedTurn) -> Generation:
    """Prefill a turn's prompt and reply with nothing from the cache."""
    cold = client.isolated().score(turn.prompt, turn.reply.output_ids)
    if cold.cached_tokens:
        raise ClientError(
            f"{client.url} reused {cold.cached_tokens} tokens under a fresh cache salt, so it has "
            "no cold run to compare with. Check that nothing in front of it drops 'cache_salt'."
        )
    return cold


def kl_divergence(sampled: Sequence[float], other: Sequence[float]) -> float:
    """Estimate KL per token from two runs' logprobs of the same tokens.

    This is Schulman's k3 estimator, r - 1 - log r. No term is negative, so errors cannot cancel.
    """
    if len(sampled) != len(other) or len(sampled) == 0:
        raise ValueError(
            f"Give logprobs of the same one or more tokens, not {len(sampled)} and {len(other)}."
        )
    log_ratio = np.array(other, np.float64) - np.array(sampled, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):  # infinity and NaN fail any threshold
        return float(np.mean(np.expm1(log_ratio) - log_ratio))


def _worst(requests: Iterable[Comparison]) -> float:
    return float(np.max([request.kl for request in requests] or [np.nan]))
