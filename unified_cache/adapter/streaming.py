"""The end of a streaming session's turn, whose row the session keeps for the next."""

from sglang.srt.runtime_context import get_spec

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req, Sessions


class StreamingTurns:
    def __init__(self, sessions: Sessions, pools: Pools, resume_from_checkpoints: bool) -> None:
        self._sessions = sessions
        self._pools = pools
        self._resume_from_checkpoints = resume_from_checkpoints

    def end(self, req: Req) -> bool:
        """Leave a request's row to its streaming session, if it has one. Return whether it did."""
        if req.session is None:
            return False
        sessions, kv, computed = self._sessions, req.kv, req.kv.kv_committed_len
        session_id = req.session.session_id
        if not req.finished() and (slot := sessions.borrowed_slot(req)) is not None:
            # The scheduler counts on the row of a request that it retracts or preempts. And with
            # overlap, its state is a step past its last token. So it goes as any request's does.
            sessions.find_active_slot(req)  # this ends the turn if it is being aborted
            del sessions.slots[session_id]
            req.lock = slot.lock
            return False
        if not sessions.try_cache_finished_req(req):
            return False
        if not self._pools.has_state:
            # SGLang counts the turn's last token as computed whenever it has a slot. Under
            # speculation it may hold a rejected guess, and the draft's KV looks one token on.
            valid = min(computed, kv.kv_committed_len - self._pools.bigram)
            kv.kv_committed_len = max(valid, kv.cache_protected_len)
        elif get_spec().speculative_algorithm and not self._resume_from_checkpoints:
            # The working state is not at the turn's end, and the session can resume from no other.
            # So the next turn matches the tree, like a first one.
            sessions.release_session(session_id)
        elif self._pools.settle_replay(kv):
            # The next turn's prefill would not see the steps that are still in ReplaySSM's ring.
            sessions.release_session(session_id)
        return True
