"""A request's way out, whether it has finished, been aborted, or goes back to the queue."""

from dataclasses import dataclass

from unified_cache.adapter.hints.service import Hints
from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.reclaim import Reclaimer
from unified_cache.adapter.request import record_of
from unified_cache.adapter.streaming import StreamingTurns
from unified_cache.core.policies.base import Policy
from unified_cache.core.tier import Tier
from unified_cache.core.usage import Usage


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
