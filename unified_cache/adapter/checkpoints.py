"""A running or finished request's checkpoint: ask where, store there, and move the request on.

The work is in proportion to what is new since the request's last checkpoint.
"""

from dataclasses import dataclass

from sglang.srt.mem_cache.base_prefix_cache import TreeLock

from unified_cache.adapter.eviction import Evictor
from unified_cache.adapter.hints.service import Hints
from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.margins import Margins
from unified_cache.adapter.placement import Checkpoint, Placement
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.role import Role
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.adapter.store import Store
from unified_cache.adapter.windows import RequestWindows
from unified_cache.core.attempt import Attempt
from unified_cache.core.counters import Counters
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy
from unified_cache.core.tier import Tier


@dataclass(eq=False)
class Checkpoints:
    _device: Tier
    _host: HostTier | None
    _pools: Pools
    _placement: Placement
    _margins: Margins | None
    _store: Store
    _windows: RequestWindows
    _snapshots: Snapshots
    _evictor: Evictor
    _hints: Hints
    _policy: Policy
    _counters: Counters
    _role: Role

    def __post_init__(self) -> None:
        self._states_per_path = self._pools.states_per_path() if self._pools.has_state else -1

    def take(self, req: Req, attempt: Attempt, up_to: int) -> None:
        pools, finished = self._pools, req.finished()
        key = pools.request_key(req, pools.cacheable_length(req, up_to))
        if finished:
            attempt.generated = len(req.output_ids)
        elif self._role is Role.DECODE:
            self._windows.retire_unwritten(req.kv)
        if req.last_node.end != req.kv.cache_protected_len:
            self._counters.no_room += 1  # its row does not continue from its lock
        else:
            for checkpoint in self._placement.plan(req, attempt, key, finished):
                self._hand_over(req, attempt, key, checkpoint, finished)
            self._clear_marks(req, key.length - key.length % pools.page)
            if finished:
                prompt = len(req.origin_input_ids) - pools.bigram
                self._policy.completed(attempt, req.last_node, prompt - prompt % pools.page)
        if not finished:
            self._windows.retire_passed(req, key.length)
            if (left := len(req.origin_input_ids) - up_to) > 0:
                self._evictor.expect(left - (up_to - req.prefix_len))
                if pools.has_state:
                    self._track_margin(req, attempt, up_to)
            if not self._policy.holds_snapshots:
                self._unlock_state(req)
                self._windows.unpin_passed(req)

    def _hand_over(
        self, req: Req, attempt: Attempt, key: Key, checkpoint: Checkpoint, finished: bool
    ) -> None:
        kv, state = req.kv, None
        if checkpoint.snapshot is not None:
            self._unlock_state(req)  # so that the old state may pay for the new one
            state = self._snapshots.take(req, checkpoint.snapshot, finished)
            if state is None:
                self._counters.no_room += 1
                return
        starts = []
        for number, start in enumerate(checkpoint.window_starts):
            starts.append(self._windows.retire(kv, number, start))
        row = self._pools.row(kv)
        lock = self._store.put(checkpoint, attempt, key, req.last_node, row, starts, state, req)
        before, req.lock, req.last_node = req.lock, TreeLock(lock.node, lock), lock.node
        self._pools.protect(kv, checkpoint.depth)
        if before is not None:
            self._device.unlock(before.receipt)
        if checkpoint.kind is not None:
            self._after_point(attempt, lock.node)

    def _after_point(self, attempt: Attempt, point: Node) -> None:
        if self._host is not None:
            self._host.stored(attempt, point)
        if self._hints.retention is not None:
            self._hints.stored(attempt, point)
        if self._states_per_path > 0:
            self._device.cap_path(point, self._states_per_path)

    def _track_margin(self, req: Req, attempt: Attempt, start: int) -> None:
        """The scheduler tracks one position for us at a time, and a fork comes first."""
        tracked = req.mamba_branching_seqlen or 0
        if self._margins is not None and (tracked <= start or tracked == attempt.kept_margin):
            self._margins.place(req, attempt, start)
            req.mamba_branching_seqlen = attempt.kept_margin or None

    def _unlock_state(self, req: Req) -> None:
        """By its first checkpoint, a request's copy of the state has been issued."""
        if req.lock is not None:
            self._device.release_state(req.lock.receipt)

    def _clear_marks(self, req: Req, end: int) -> None:
        """SGLang's notes of where a checkpoint was due."""
        if self._pools.has_state:
            req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None
        elif req.swa_branching_seqlen is not None and req.swa_branching_seqlen <= end:
            req.swa_branching_seqlen = None
