"""The policies with a fixed rule: `lru`, `frequency`, and those of SGLang's own cache."""

from math import isfinite

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.base import Policy, last_use
from unified_cache.core.tree.node import Node, previous_point
from unified_cache.core.tree.slots import FULL, STATE
from unified_cache.core.tree.tier import Tier, TierObserver


class Lru(Policy):
    """Least recently used first."""

    def rank(self, pool: int, node: Node) -> float:
        return last_use(pool, node)


class Frequency(Policy):
    """Least often reused first. The counts are in the history, so they survive eviction."""

    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return node.record.reuses if node.record else 0, last_use(pool, node)


class HitCounts(TierObserver):
    """Counts the requests that have used each node. A request counts once, at the deepest node of
    its prefix, and a node that leaves the tree hands its count to its parent.
    """

    def __init__(self) -> None:
        self._hits: dict[Node, int] = {}

    def hits(self, node: Node) -> int:
        return self._hits.get(node, 0)

    def reached(self, attempt: Attempt, node: Node) -> None:
        if attempt.point in self._hits:
            self._hits[attempt.point] -= 1
        self._hits[node] = self.hits(node) + 1

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._hits[copy] = max(self.hits(copy), self.hits(original))

    def retiring(self, node: Node) -> None:
        self._hits[node.parent] = self.hits(node.parent) + self._hits.pop(node, 0)


# The rest are the orders that SGLang's own cache offers, under the same names and options. Their
# counts end with the node. Unlike in stock, splitting a node is no use of its tail.


class _CountsUses(Policy):
    """KV counts the requests that pass it, and a snapshot those that restore it."""

    def __init__(self) -> None:
        self._counts = HitCounts()
        self._restores: dict[Node, int] = {}

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        for tier in filter(None, (device, host)):
            tier.observe(self._counts)

    def reached(self, attempt: Attempt, node: Node) -> None:
        self._counts.reached(attempt, node)

    def admitted(self, attempt: Attempt, node: Node) -> None:
        self._restores[node] = self._restores.get(node, 0) + 1

    def checkpointed(self, attempt: Attempt, node: Node) -> None:
        self._restores.pop(node, None)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._restores[copy] = max(self._restores.get(node, 0) for node in (copy, original))

    def retiring(self, node: Node) -> None:
        self._restores.pop(node, None)

    def uses(self, pool: int, node: Node) -> int:
        return self._counts.hits(node) if pool == FULL else 1 + self._restores.get(node, 0)


class Lfu(_CountsUses):
    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return self.uses(pool, node), last_use(pool, node)


class Slru(_CountsUses):
    """What has been used fewer than `protected_threshold` times goes first."""

    def __init__(self, protected_threshold: int = 2) -> None:
        super().__init__()
        self._threshold = _count("protected_threshold", protected_threshold)

    def rank(self, pool: int, node: Node) -> tuple[bool, int]:
        return self.uses(pool, node) >= self._threshold, last_use(pool, node)


class Priority(Policy):
    """A prefix has the highest priority of the requests that share it."""

    def __init__(self) -> None:
        self._priorities: dict[Node, int] = {}

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        self._favours_prompts = device.shape.resumes_anywhere

    def rank(self, pool: int, node: Node) -> tuple[int, int]:
        return self._of(node), last_use(pool, node)

    def reached(self, attempt: Attempt, node: Node) -> None:
        if node.resumable:
            self._raise(node, attempt.priority)
        else:
            self._priorities[node] = attempt.priority

    def completed(self, attempt: Attempt, node: Node, prompt: int) -> None:
        """A prompt outranks its output, which is less often sent back."""
        if self._favours_prompts and node.end > prompt > 0:
            while node.start >= prompt:
                node = node.parent
            self._raise(node, attempt.priority + 1)

    def split(self, upper: Node, lower: Node) -> None:
        self._priorities[upper] = self._of(lower)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._priorities[copy] = self._of(original)

    def retiring(self, node: Node) -> None:
        self._raise(node.parent, self._priorities.pop(node, 0))

    def _of(self, node: Node) -> int:
        return self._priorities.get(node, 0)

    def _raise(self, node: Node, priority: int) -> None:
        self._priorities[node] = max(self._of(node), priority)


class Tlru(Policy):
    """Tail-optimised LRU (arXiv 2510.15152): first what a conversation can lose while its next
    turn still prefills at most `threshold` tokens.
    """

    def __init__(self, threshold: int = 0, next_prompt_estimate: int = 0) -> None:
        estimate = _count("next_prompt_estimate", next_prompt_estimate)
        self._allowance = _count("threshold", threshold) - estimate
        # How far the conversations through a node went, before their tails were evicted.
        self._deepest: dict[Node, int] = {}

    def rank(self, pool: int, node: Node) -> tuple[bool, int]:
        left = node.start if pool == FULL else previous_point(node).end
        return left < self._length(node) - self._allowance, last_use(pool, node)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._deepest[copy] = self._length(original)

    def retiring(self, node: Node) -> None:
        length = self._deepest.pop(node, node.end)
        self._deepest[node.parent] = max(self._length(node.parent), length)

    def _length(self, node: Node) -> int:
        return self._deepest.get(node, node.end)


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
        self._floors: dict[Node, float] = {}

    def rank(self, pool: int, node: Node) -> float:
        if pool != STATE:
            return super().rank(pool, node)
        start, end = previous_point(node).end, node.end
        saves = (end - start) * (self._d + self._e * (start + end) / 200_000)
        return self._floors.get(node, 0.0) + saves

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        self._device = device

    def admitted(self, attempt: Attempt, node: Node) -> None:
        if node.end:
            self._floors[node] = self._watermark

    def checkpointed(self, attempt: Attempt, node: Node) -> None:
        self._floors[node] = self._watermark

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self._floors[copy] = self._floors.get(original, 0.0)

    def retiring(self, node: Node) -> None:
        self._floors.pop(node, None)

    def dropping(self, tier: Tier, point: Node, short: int | None) -> None:
        if short == STATE and tier is self._device:
            self._watermark = max(self._watermark, self.rank(STATE, point))


class JointLru(Lru):
    """Where the pools share their memory, they also share one order."""

    ranks_across_pools = True


def _count(option: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{option} must be a whole number of at least 0, not {value!r}.")
    return value
