"""A request's way out, whether it has finished, been aborted, or goes back to the queue."""

from dataclasses import dataclass

from sglang.srt.runtime_context import get_spec

from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.core.history.usage import Usage
from unified_cache.core.policies.base import Policy
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req, Sessions, record_of
from unified_cache.host.tier import HostTier
from unified_cache.metrics.monitor import Monitor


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


@dataclass(eq=False)
class Release:
    """Between `begin` and `end`, SGLang takes the last checkpoint, frees the row and unlocks."""

    _device: Tier
    _host: HostTier | None
    _usage: Usage
    _policy: Policy
    _turns: StreamingTurns
    _reclaimer: Reclaimer
    _monitor: Monitor
    _hints: Hints

    def begin(self, req: Req) -> bool:
        """Return True if a streaming session keeps the row. Then nothing else is called."""
        if req.lock is not None:
            self._usage.touch(req.lock.node)
        kept = self._turns.end(req)
        if kept:
            self._close_record(req, req.finished())
        return kept

    def end(self, req: Req, checkpointed: bool) -> None:
        # A prefill server may mark a request as finished only afterwards.
        self._close_record(req, checkpointed or req.finished())
        if req.kv.holds_mamba:
            self._reclaimer.free_request_states(req)

    def _close_record(self, req: Req, is_over: bool) -> None:
        record = record_of(req)
        if self._hints.retention is not None or record.hint is not None:
            self._hints.ended(record.hint, record.attempt, req, is_over)
        if record.attempt is not None:
            self._policy.released(record.attempt)
            if self._host is not None:
                self._host.released(record.attempt)
            record.attempt = None
        self._reclaimer.transfer_ended(req)
        self._monitor.released(req, record, idle=not self._device.tree.locked)
