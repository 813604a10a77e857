"""Computes a cold prefix once for the requests that arrive with it together.

The first of them is the *leader*. It takes a checkpoint where most is saved for those behind it in
the queue, and these *followers* wait until it has.

Say seven waiting requests share 1,500 uncached tokens with the leader, and twenty more only the
first 300. A checkpoint at 1,500 saves 10,500 tokens and one at 300 saves 8,100, so seven follow.
The others go on as usual, and the first of each group among them becomes a leader too.
"""

from typing import NamedTuple

from unified_cache.admission.line import may_wait
from unified_cache.core.history.attempt import Attempt
from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req, notes_of

# Following costs one more prefill batch. A batch's fixed time is that of about this share of a
# chunk, whose size SGLang chooses by the GPU. A follower must save an eighth of that by itself.
_BATCH_COST, _FOLLOWER_COST = 8, 64
_LOOK_AHEAD = 128
# A leader's checkpoint can fail, or be evicted before anybody resumes there.
MOST_LEADERS = 2


class _Leader(NamedTuple):
    req: Req
    attempt: Attempt
    depth: int

    def is_on_its_way(self) -> bool:
        req = self.req
        is_running = req.lock is not None and notes_of(req).attempt is self.attempt
        is_past = req.output_ids or req.finished() or req.kv.cache_protected_len >= self.depth
        return is_running and not is_past


class Bursts:
    def __init__(self, *, pools: Pools, chunk: int, step: int, one_state_within: float) -> None:
        """Checkpoints can be every `step` positions. For `one_state_within`, see `Traits`."""
        self.queue: list[Req] = []
        self.leaders: list[_Leader] = []
        self._pools = pools
        self._step = step
        self._least_in_all = chunk // _BATCH_COST
        self._least_each = max(chunk // _FOLLOWER_COST, step)
        self._one_state_within = one_state_within if pools.has_state else 0
        self._asked: tuple[object, ...] = ()
        self._answer = 0

    def must_follow(self, req: Req, attempt: Attempt, hit: int) -> bool:
        """Whether a leader is about to cache notably more of the prompt than `hit`."""
        self.leaders = [leader for leader in self.leaders if leader.is_on_its_way()]
        notes = notes_of(req)
        for leader in self.leaders:
            is_useful = hit + self._least_each <= leader.depth <= attempt.limit
            if is_useful and self._shared(leader.req, req, leader.depth) == leader.depth:
                if leader.attempt is not notes.leader:
                    notes.leader, notes.leaders = leader.attempt, notes.leaders + 1
                return notes.leaders <= MOST_LEADERS
        return False

    def lead(self, req: Req, attempt: Attempt, hit: int) -> int:
        """Return where the request should take a checkpoint for its followers, or 0."""
        tokens, queue, at = req.origin_input_ids, self.queue, hit + self._least_each - 1
        if len(queue) < 2 or len(tokens) <= at:
            return 0
        # A request that does not fit is offered again at every decode step.
        if (question := (req, hit, len(queue), queue[-1])) != self._asked:
            token = tokens[at]
            alike = [
                other
                for other in queue[:_LOOK_AHEAD]
                if len(ids := other.origin_input_ids) > at and ids[at] == token and other is not req
            ]
            self._asked, self._answer = question, self._best_depth(req, hit, alike) if alike else 0
        if self._answer:
            self.leaders.append(_Leader(req, attempt, self._answer))
        return self._answer

    def _best_depth(self, req: Req, hit: int, alike: list[Req]) -> int:
        length, step = len(req.origin_input_ids), self._step
        waiting = (other for other in alike if other.lock is None and may_wait(other))
        depths = [self._shared(req, other, length) // step * step for other in waiting]
        savings = [
            ((depth - hit) * followers, depth)
            for followers, depth in enumerate(sorted(depths, reverse=True), 1)
            if depth - hit >= self._least_each
        ]
        saved, depth = max(savings, default=(0, 0))
        # The state at the fork may take the place of the one at the prompt's end.
        forgone = length - depth if length - depth < self._one_state_within else 0
        return depth if saved > self._least_in_all + forgone else 0

    def _shared(self, leader: Req, other: Req, most: int) -> int:
        """How much of the leader's prompt the other could resume after, up to `most`."""
        pools = self._pools
        return pools.prompt_key(leader).shared_with(pools.prompt_key(other), most)
