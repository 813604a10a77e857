"""SGLang's prefix-cache interface: the cache's construction, and the life of a request."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton
from sglang.srt.mem_cache.base_prefix_cache import DecLockRefResult, TreeLock
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.runtime_context import mamba_checkpoint_grid
from sglang.srt.session.streaming_session import StreamingSession

from unified_cache.adapter import adoption
from unified_cache.adapter.checkpoints import Checkpoints
from unified_cache.adapter.diagnostics import Diagnostics
from unified_cache.adapter.disaggregation import role
from unified_cache.adapter.events import Events
from unified_cache.adapter.eviction import Eviction
from unified_cache.adapter.host.surface import HostSurface, Receipt
from unified_cache.adapter.matching import Matching
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.parts import visit_of
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.sessions import RadixSessions, end_streaming_turn
from unified_cache.adapter.settings import choose_policy
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.history import History
from unified_cache.core.node import Node
from unified_cache.core.tier import Lock, Tier
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


class Cache(Matching, Eviction, Diagnostics, HostSurface):
    """A node handle is a core `Node`, and a lock's receipt a core `Lock`."""

    def __init__(self, params: Any, pools: Pools) -> None:
        self.req_to_token_pool = params.req_to_token_pool
        self.token_to_kv_pool_allocator = params.token_to_kv_pool_allocator
        self.page_size = params.page_size
        self.disable = False
        self.enable_session_radix_cache = params.enable_session_radix_cache
        self.session = StreamingSession(self)
        self.tree_core = SimpleNamespace(is_eagle=pools.bigram)
        self.kv_events = KVCacheEventRecorder(
            enabled=params.enable_kv_cache_events,
            page_size=self.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        self._new_policy = choose_policy(params)
        self._pools = pools
        self._shape = pools.shape
        self._role = role()
        self._snapshots = Snapshots(pools, params.enable_mamba_extra_buffer, self._evict_a_state)
        self._state_grid = mamba_checkpoint_grid(self.page_size) if self._shape.has_state else 0
        self._replays_window = params.decoder_swa_bounded_replay
        self._rebuilds_window = is_unified_kv_triton()
        self._describe_components()
        self.monitor = Monitor(params, pools)
        self.reset()
        if params.enable_metrics:
            self.init_metrics_collector()

    def init_metrics_collector(self) -> None:
        super().init_metrics_collector()
        self.monitor.export(self.metrics_collector)

    def reset(self) -> None:
        """Forget everything. The caller clears the device pools."""
        allocator, pools = self.token_to_kv_pool_allocator, self._pools
        tokens = max(getattr(allocator, "size_full", 0), allocator.size)
        if self.host_pool_group is not None:
            tokens = max(tokens, self.full_kv_pool_host.size)
        self._policy = self._new_policy()
        self._tier = Tier(self._shape, self._policy.rank, torch.cat)
        self._usage = Usage(self._tier, History(self.page_size, tokens), self._policy)
        self.root_node = self._tier.tree.root
        self.session.slots.clear()
        self._reset_host()
        self._checkpoints = Checkpoints(
            self._usage, pools, self._snapshots, self._host, self._reprefill_tail
        )
        self.monitor.watch(self._usage, self._checkpoints, self._state_grid)
        self._radix_sessions = RadixSessions(self._tier, self._host.tier if self._host else None)

        tiers = {StorageMedium.GPU: self._tier}
        if self._host is not None:
            tiers[StorageMedium.CPU] = self._host.tier
        self._events = [
            Events(tier.tree, self.kv_events, medium, pools.radix_key, pools.bigram)
            for medium, tier in tiers.items()
            if self.kv_events.enabled
        ]
        self.kv_events.record_all_cleared()

    def _follow_role(self) -> None:
        """/pd_role_switch empties the cache first, and changes the role afterwards."""
        if self._role != role():
            self._role = role()
            needs_windows = self._pools.needs_windows()
            self._shape = self._pools.shape = replace(self._shape, needs_windows=needs_windows)
            self.reset()

    def match_prefix(self, params: Any) -> Any:
        self._follow_role()
        return super().match_prefix(params)

    def supports_swa(self) -> bool:
        return bool(self._shape.windows) or self._pools.all_window

    def supports_mamba(self) -> bool:
        return self._shape.has_state

    # Locks

    def lock(self, node: Any) -> Any:
        # Host hits and streaming sessions have handles of their own, with nothing to lock here.
        return TreeLock(node, self._tier.lock(node)) if isinstance(node, Node) else None

    def unlock(self, lock: Any) -> None:
        if lock is not None:
            self._tier.unlock(lock.receipt)
            self._pools.free(self._tier, only_due=True)

    def inc_lock_ref(self, node: Node) -> Receipt:
        return Receipt(self._tier.lock(node))

    def dec_lock_ref(self, node: Node, params: Lock | None = None) -> Any:
        firsts = [window.first(node.end) for window in self._tier.windows]
        whole = Lock(node, firsts, node in self._tier.states.locks)
        self.unlock(TreeLock(node, params or whole))
        return DecLockRefResult()

    def release_swa(self, lock: Any) -> None:
        if lock is not None and self._shape.windows:
            lock.swa_released = True
            self._tier.release_snapshot(lock.receipt)
            self._pools.free(self._tier, only_due=True)

    def release_swa_prefix_lock(self, req: Any) -> None:
        # The scheduler counts decode steps against one window, but the lock may have moved since.
        length, anchor = req.kv.kv_committed_len, req.kv.cache_protected_len
        if all(length - window >= anchor for window in self._shape.windows):
            self.release_swa((self.session.borrowed_slot(req) or req).lock)

    # A request's life

    def maybe_hand_to_session(self, req: Any) -> None:
        """Called once a chunk has its slots: the first sure sign that a match is really used."""
        self._follow_role()
        visit = self._admit(req) if isinstance(req.last_node, Node) else None
        if not hasattr(req, "unified_cache_misses"):
            # A streaming session's turn resumes from the session, whatever the tree has.
            self.monitor.admitted(req, visit or Visit())
        self.session.take(req)

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        if req.session is None or not self.session.try_checkpoint(req, up_to=up_to):
            self.checkpoint_into_tree(req, up_to=up_to)

    def checkpoint_into_tree(self, req: Any, *, up_to: int) -> None:
        req.last_node = req.lock.node if req.lock and req.lock.node.end else self.root_node
        visit = self._admit(req)
        if self._events:  # the device's come first
            self._events[0].session_id = req.session_id
        self._checkpoints.take(req, visit, up_to)
        if self._events:
            self._events[0].session_id = None
        if self.enable_session_radix_cache and req.finished() and not _aborted(req):
            self._radix_sessions.finished(req, req.last_node)

    def advance_unpublished_req(self, req: Any) -> None:
        self._checkpoints.retire_windows(req, req.extend_end - self._pools.bigram)

    def claim_kv_row(self, req: Any) -> bool:
        if req.lock is not None:
            self._usage.touch(req.lock.node)
        claimed = req.session is not None and end_streaming_turn(self.session, req, self._pools)
        if claimed:
            self._end_visit(req)
        return claimed

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        self._end_visit(req)
        if req.kv.holds_mamba:
            self._pools.release_states(req)
        if not self._tier.tree.locked:  # an idle cache holds nothing but what it can serve
            self._pools.free(self._tier)

    def swa_retain_floor(self, req: Any, *, window: int | None = None) -> int | None:
        """A tracked state is only worth storing with the window before it."""
        tracked = req.kv.mamba_last_track_seqlen
        if tracked is None or not (self._shape.has_state and self._shape.windows):
            return None
        return tracked - (window or self._shape.windows[0])

    def _end_visit(self, req: Any) -> None:
        for slots in self._tier.held.pop(req, ()):
            self._pools.free_kv(slots)
        self._policy.released(visit_of(req))
        req.unified_cache_visit = None
        self.monitor.released(req)

    def _admit(self, req: Any) -> Visit:
        visit = visit_of(req)
        if not visit.admitted:
            node = req.last_node
            if not node.end and req.kv.mamba_cow_src_index is not None:
                # SGLANG_RADIX_FORCE_MISS discards the match, but not the copy that it staged.
                req.kv.mamba_cow_src_index, req.kv.mamba_needs_clear = None, True
            # A decode server matches a prompt to its very end; the others leave one token.
            matched = max(node.end, visit.kv_depth) + self._pools.bigram
            key = self._pools.request_key(req, max(len(req.full_untruncated_fill_ids) - 1, matched))
            if visit.chain is None or visit.hit != node.end:
                self._usage.survey(visit, key, node, node.end, visit.kv_depth)
            self._usage.admit(visit, key, node)
            if self._host is not None:
                self._host.offer(node, reused=True)
        return visit

    def insert(self, params: Any) -> Any:
        """Store a prefix that no request holds. The cache owns the given slots afterwards."""
        return adoption.insert(self._usage, self._pools, params)

    # Sessions

    def session_records(self) -> dict[str, Any]:
        return {session_id: slot.kv for session_id, slot in self.session.slots.items()}

    def release_session(self, session_id: str) -> None:
        self.session.release_session(session_id)

    def open_radix_session(self, session_id: str) -> int:
        return self._radix_sessions.open(session_id)

    def ensure_session_generation(self, session_id: str) -> int:
        return self._radix_sessions.generation(session_id)

    def release_radix_session(self, session_id: str) -> None:
        self._radix_sessions.close(session_id)


def _aborted(req: Any) -> bool:
    return req.finished_reason.to_json()["type"] == "abort"
