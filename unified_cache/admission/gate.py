"""Answers the scheduler in each of its rounds: first about the queue, and then about each request.

The operator's --schedule-policy decides how far the cache may go. With the default, it may change
the order. With one that puts hits first by itself, it only makes requests wait in their place,
unless the queue is so long that SGLang has stopped ranking it. With any other, a wait would hold up
the hits behind it, so the cache stays out.
"""

from collections.abc import Callable
from enum import Enum, auto

from unified_cache.admission.bursts import Bursts
from unified_cache.admission.line import Line, may_wait
from unified_cache.core.history.attempt import Attempt
from unified_cache.engine.objects import Adder
from unified_cache.engine.request import Req, attempt_of, notes_of
from unified_cache.metrics.holds import PREFIX, Holds

_HITS_FIRST = "lpm", "dfs-weight", "hrrn", "shortest-prefill-first", "uniboost"


class Verdict(Enum):
    ADMIT = auto()
    """As far as the cache is concerned."""
    SKIP = auto()
    STOP = auto()
    """Nobody behind the request is admitted in this round either."""


class Gate:
    def __init__(
        self,
        *,
        line: Line,
        bursts: Bursts | None,
        fork_at: Callable[[Req, Attempt, int], None],
        holds: Holds,
        is_fcfs_typed: bool,
        has_priorities: bool,
    ) -> None:
        self._line = line
        self._bursts = bursts
        self._fork_at = fork_at
        self._holds = holds
        self._is_fcfs_typed = is_fcfs_typed
        self._has_priorities = has_priorities
        self._may_hold = self._may_reorder = self._has_skipped = False

    def order(self, queue: list[Req], policy: str, is_ranked: bool) -> None:
        """`queue` is as that --schedule-policy has left it, ranked by hits or not, and is changed
        in place.
        """
        self._may_hold = not self._is_fcfs_typed if policy == "fcfs" else policy in _HITS_FIRST
        self._may_reorder = self._may_hold and (policy == "fcfs" or not is_ranked)
        self._has_skipped = False
        if self._may_hold:
            self._line.order(queue, self._may_reorder)
            if self._bursts is not None:
                self._bursts.queue = queue

    @property
    def looks_ahead(self) -> bool:
        """Whether `order` looks at each arrival, which protects what it will hit."""
        return self._may_hold and self._line.thrashing.is_on

    def judge(self, req: Req, adder: Adder) -> Verdict:
        """The request has just been matched."""
        # To hold a request that has just preempted others would waste their work.
        if not (self._may_hold and may_wait(req)) or adder.preempt_list:
            return Verdict.ADMIT
        bursts, attempt, hit = self._bursts, attempt_of(req), req.prefix_len + req.host_hit_length
        # A request that is skipped must not be passed by a lower priority.
        aside = Verdict.SKIP if self._may_reorder and not self._has_priorities else Verdict.STOP
        if bursts is not None and bursts.leaders and bursts.must_follow(req, attempt, hit):
            self._holds.began(req, PREFIX)
            self._has_skipped = True
            return aside
        if self._has_skipped and req.seqlen - hit > (adder.rem_chunk_tokens or req.seqlen):
            return Verdict.STOP  # the followers would have to wait for all of its chunks
        if self._line.thrashing.is_on:
            verdict = self._judge_by_room(req, hit, adder, aside)
            if verdict is not Verdict.ADMIT:
                return verdict
        if bursts is not None:
            self._fork_at(req, attempt, bursts.lead(req, attempt, hit))
        return Verdict.ADMIT

    def _judge_by_room(self, req: Req, hit: int, adder: Adder, aside: Verdict) -> Verdict:
        line, running, batch = self._line, adder.running_batch.reqs, adder.can_run_list
        is_in_place = req in line
        line.note_hit(req, hit)
        if req not in line:
            is_barred = self._may_reorder and line.falls_due(req, batch)
            return Verdict.STOP if is_barred else Verdict.ADMIT
        if self._may_reorder and not is_in_place and len(line) > 1 and (running or batch):
            return aside
        if line.has_room_for(req, running, batch):
            return Verdict.ADMIT
        line.held()
        return Verdict.STOP if is_in_place else aside

    def admitted(self, req: Req, attempt: Attempt) -> None:
        """Call at a request's first admission."""
        self._line.admitted(req)
        if attempt.length:
            self._line.thrashing.count(notes_of(req), attempt)

    def close(self) -> None:
        self._line.clear()
