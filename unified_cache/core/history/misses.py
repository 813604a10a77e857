"""Why the tokens of a prompt were not hits. Nothing here steers the cache.

Say a prompt of 1,000 tokens hits 200. The history has seen its first 700, with a point at 600 that
went when states were short. Then 400 tokens are `state_evicted`, 100 `no_checkpoint` and the rest
`never_seen`, but for the few past the last place for a checkpoint, which are `alignment`.
"""

from collections.abc import Callable, Sequence

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.history import History
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Record
from unified_cache.core.tree.slots import WINDOW
from unified_cache.core.tree.tier import Shape

# The three kinds of eviction have the numbers of their pools.
KV_EVICTED, STATE_EVICTED, WINDOW_EVICTED, NO_CHECKPOINT, ALIGNMENT, NEVER_SEEN = range(6)
DESCRIPTIONS = {
    "kv_evicted": ("KV evicted", "The FULL pool was short."),
    "state_evicted": ("State evicted", "The mamba pool was short."),
    "window_evicted": ("Window evicted", "The SWA pool was short."),
    "no_checkpoint": ("No checkpoint", "Seen before, but nothing was kept to resume from there."),
    "alignment": ("Alignment", "Past the last position where a hit can end."),
    "never_seen": ("Never seen", "New text, or too old to be remembered."),
}
"""Each reason's name in metrics and JSON, with its title and meaning in a report."""
REASONS = tuple(DESCRIPTIONS)

_POINTS_TRIED = 3
# Below this share of the prompts, a pool's misses are not worth an operator's attention.
_NOTABLE_SHARE = 0.05


class Misses:
    """`step` is the spacing of the positions where a checkpoint can be."""

    def __init__(self, shape: Shape, history: History, step: int, bigram: bool) -> None:
        self._page = shape.page
        self._has_state = shape.has_state
        self._anywhere = shape.resumes_anywhere
        self._history = history
        self._step = step
        self._bigram = bigram

    def explain(
        self, attempt: Attempt, prompt: int, hit: int, key_of: Callable[[int], Key]
    ) -> list[int]:
        """Tokens for each reason, `prompt - hit` in all. `key_of` gives the key of so many."""
        tokens = [0] * len(REASONS)
        last, seen, at = prompt - 1 - self._bigram, attempt.seen, hit
        if seen - hit >= self._page:
            at = self._explain_known(attempt, prompt, hit, key_of, tokens)
        if seen and seen >= last - last % self._step:
            seen = last  # no checkpoint can be inside the last step, whatever that holds
        if (new := last - (seen if seen > at else at)) > 0:
            tokens[NEVER_SEEN] = new
        tokens[ALIGNMENT] = prompt - at - tokens[NEVER_SEEN]
        return tokens

    def _explain_known(
        self,
        attempt: Attempt,
        prompt: int,
        hit: int,
        key_of: Callable[[int], Key],
        tokens: list[int],
    ) -> int:
        """Give reasons to the misses that had been seen before. Return where those end."""
        limit = min(attempt.limit, prompt) // self._page * self._page
        end = max(min(attempt.seen // self._step * self._step, limit), hit)
        # The scheduler may turn down what the match offers. Nothing was evicted there.
        start = min(max(hit, attempt.offered), end)
        pool, depth = self._loss(attempt, prompt, start, key_of)
        lost = max(min(depth, limit) - start, 0)
        end = max(end, start + lost)
        tokens[min(pool, WINDOW)] = lost  # a model's further window pools count as its first
        tokens[NO_CHECKPOINT] = end - hit - lost
        return end

    def _loss(
        self, attempt: Attempt, prompt: int, start: int, key_of: Callable[[int], Key]
    ) -> tuple[int, int]:
        """The pool that has cost the prompt a hit past `start`, and how deep that hit was."""
        if self._anywhere:
            return KV_EVICTED, attempt.once_cached
        history, point = self._history, attempt.origin
        if not self._has_state and attempt.length - attempt.seen < history.block:
            # The same prompt again resumes just short of the point at its own end.
            key = key_of(prompt)
            point = history.recall(history.chain(key, point), key)[1] or point
        for _ in range(_POINTS_TRIED):
            if point is None or point.depth <= start:
                break
            if point.lost_to is not None:
                return point.lost_to, point.depth
            point = self._point_before(attempt, point, key_of)  # the policy skipped this one
        return KV_EVICTED, 0

    def _point_before(
        self, attempt: Attempt, point: Record, key_of: Callable[[int], Key]
    ) -> Record | None:
        assert attempt.chain is not None
        return self._history.recall(attempt.chain, key_of(point.depth - 1 + self._bigram))[1]


def short_pool(misses: Sequence[int], prompt_tokens: int) -> int | None:
    """The pool that has caused most of the avoidable misses, if they matter."""
    pool = max((KV_EVICTED, STATE_EVICTED, WINDOW_EVICTED), key=misses.__getitem__)
    is_most = 2 * misses[pool] > sum(misses[: NO_CHECKPOINT + 1])
    return pool if is_most and misses[pool] >= _NOTABLE_SHARE * prompt_tokens else None
