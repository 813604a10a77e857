"""The orders that SGLang's own cache offers, under the same names and options.

Their counts live in the node, and so end with it.
"""

from math import isfinite

from unified_cache.core.node import FULL, STATE, Node
from unified_cache.core.policies.base import Policy, last_use, previous_point
from unified_cache.core.policies.lru import Lru


class Lfu(Policy):
    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return _uses(pool, node), last_use(pool, node)


class Slru(Policy):
    """What has been used fewer than `protected_threshold` times goes first."""

    def __init__(self, protected_threshold: int = 2) -> None:
        self._threshold = _count("protected_threshold", protected_threshold)

    def rank(self, pool: int, node: Node) -> tuple[bool, int]:
        return _uses(pool, node) >= self._threshold, last_use(pool, node)


class Priority(Policy):
    """A prefix has the highest priority of the requests that share it."""

    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return node.priority, last_use(pool, node)


class Tlru(Policy):
    """Tail-optimised LRU (arXiv 2510.15152): first what a conversation can lose while its next
    turn still prefills at most `threshold` tokens.
    """

    def __init__(self, threshold: int = 0, next_prompt_estimate: int = 0) -> None:
        estimate = _count("next_prompt_estimate", next_prompt_estimate)
        self._spare = _count("threshold", threshold) - estimate

    def rank(self, pool: int, node: Node) -> tuple[bool, int]:
        left = node.start if pool == FULL else previous_point(node).end
        return left < max(node.deepest, node.end) - self._spare, last_use(pool, node)


class StateCost(Lru):
    """GreedyDual on states: each is worth the prefill that it saves, on top of the worth of the
    last victim when it was used. A token at depth x costs d + e * x / 100,000.
    """

    def __init__(self, d: float = 1.862e-5, e: float = 3.33e-6) -> None:
        numbers = all(isinstance(x, int | float) and isfinite(x) and x >= 0 for x in (d, e))
        if not numbers or d == e == 0:
            raise ValueError(f"d and e must be at least 0 and not both 0, not {d!r} and {e!r}.")
        self._d, self._e = d, e
        self._watermark = 0.0

    def rank(self, pool: int, node: Node) -> float:
        if pool != STATE:
            return super().rank(pool, node)
        start, end = previous_point(node).end, node.end
        return node.credit + (end - start) * (self._d + self._e * (start + end) / 200_000)

    def used(self, node: Node) -> None:
        node.credit = self._watermark

    def dropping(self, node: Node, short: int | None) -> None:
        if short == STATE:
            self._watermark = max(self._watermark, self.rank(STATE, node))


class JointLru(Lru):
    """Where the pools share their memory, they also share one order."""

    ranks_across_pools = True


def _uses(pool: int, node: Node) -> int:
    return node.hits if pool == FULL else 1 + node.restores


def _count(option: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{option} must be a whole number of at least 0, not {value!r}.")
    return value
