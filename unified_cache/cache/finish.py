"""An admitted request's way out, whether it has finished, been aborted, or goes back to the queue.

SGLang says nothing of one that leaves the queue unserved: see `core/eviction/waiting.py`.
"""

from sglang.srt.runtime_context import get_spec

from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.core.history.usage import Usage
from unified_cache.engine.request import Req, notes_of


class Finish:
    """Between `begin` and `end`, SGLang takes the last checkpoint, frees the row and unlocks."""

    def __init__(self, *, reclaimer: Reclaimer, usage: Usage, hints: Hints, setup: Setup) -> None:
        self._reclaimer = reclaimer
        self._usage = usage
        self._hints = hints
        self._setup = setup
        self._device, self._host = reclaimer.device, reclaimer.host

    def begin(self, req: Req) -> bool:
        """Return True if a streaming session keeps the row. Then nothing else is called."""
        if req.lock is not None:
            self._usage.touch(req.lock.node)
        kept = req.session is not None and self._leave_to_session(req)
        if kept:
            self._end_attempt(req, req.finished())
        return kept

    def end(self, req: Req, checkpointed: bool) -> None:
        # A prefill server may mark a request as finished only afterwards.
        self._end_attempt(req, checkpointed or req.finished())
        if req.kv.holds_mamba:
            self._reclaimer.free_request_states(req)

    def _end_attempt(self, req: Req, is_over: bool) -> None:
        notes = notes_of(req)
        if self._hints.retention is not None or notes.hint is not None:
            self._hints.ended(notes.hint, notes.attempt, req, is_over)
        if notes.attempt is not None:
            has_more = req.extend_end < len(req.origin_input_ids)
            notes.attempt.is_cut_short = notes.attempt.admitted and has_more
            self._usage.policy.ended(notes.attempt)
            if self._host is not None:
                self._host.ended(notes.attempt)
            notes.attempt = None
        self._reclaimer.transfer_ended(req)
        self._setup.monitor.ended(req, notes, idle=not self._device.tree.locked)

    def _leave_to_session(self, req: Req) -> bool:
        """Leave a request's row to its streaming session's next turn. False if it cannot be."""
        assert req.session is not None
        sessions, kv, computed = self._setup.sessions, req.kv, req.kv.kv_committed_len
        session_id = req.session.session_id
        if not req.finished() and (slot := sessions.borrowed_slot(req)) is not None:
            # The scheduler counts on the row of a request that it retracts or preempts. And with
            # overlap, its state is a step past its last token. So the session gives the row up.
            sessions.find_active_slot(req)  # this ends the turn if it is being aborted
            del sessions.slots[session_id]
            req.lock = slot.lock
            return False
        if not sessions.try_cache_finished_req(req):
            return False
        if not self._setup.pools.has_state:
            # SGLang counts the turn's last token as computed whenever it has a slot. Under
            # speculation it may hold a rejected guess, and the draft's KV looks one token on.
            valid = min(computed, kv.kv_committed_len - self._setup.pools.bigram)
            kv.kv_committed_len = max(valid, kv.cache_protected_len)
        elif (
            get_spec().speculative_algorithm
            and not self._setup.traits.sessions_resume_from_checkpoints
        ):
            # The working state is not at the turn's end, and the session can resume from no other.
            # So the next turn matches the tree, like a first one.
            sessions.release_session(session_id)
        elif self._setup.pools.settle_replay(kv):
            # The next turn's prefill would not see the steps that are still in ReplaySSM's ring.
            sessions.release_session(session_id)
        return True
