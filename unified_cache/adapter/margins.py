"""Keeps a prompt's resume point clear of the tokens that the next request may not repeat.

A chat template ends a prompt with tokens that open the reply, and often renders them differently in
the next turn. A request for the same prompt must compute the last token again.
"""

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req
from unified_cache.core.attempt import Attempt, Margin
from unified_cache.core.policies.base import Policy

_TOKENS = 16


class Margins:
    def __init__(self, pools: Pools, policy: Policy, state_grid: int) -> None:
        self._pools = pools
        self._policy = policy
        self._step = state_grid or pools.page

    def place(self, req: Req, attempt: Attempt, start: int) -> None:
        """The request's prefill goes on from `start`, from where the grid of states is counted."""
        prompt, step = len(req.origin_input_ids) - self._pools.bigram, self._step
        early = prompt - _TOKENS - (prompt - _TOKENS - start) % step
        late = prompt - (prompt - start) % step
        if start < early < late and not req.output_ids:
            attempt.margin = Margin(early, late, self._policy.wants_margin())
        elif attempt.margin is not None and attempt.margin.early > start:
            attempt.margin = None
