"""SGLang's prefix-cache interface, as far as it is the same in every supported version."""

from abc import abstractmethod
from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton
from sglang.srt.mem_cache.base_prefix_cache import DecLockRefResult, MatchResult, TreeLock
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.runtime_context import mamba_checkpoint_grid
from sglang.srt.session.streaming_session import StreamingSession
from torch import Tensor

from unified_cache.adapter import adoption
from unified_cache.adapter.checkpoints import Checkpoints
from unified_cache.adapter.events import Events
from unified_cache.adapter.host import HostHit
from unified_cache.adapter.host_surface import HostSurface, Receipt
from unified_cache.adapter.pools import Pools, concatenate
from unified_cache.adapter.sessions import RadixSessions, end_streaming_turn
from unified_cache.adapter.settings import choose_policy
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.history import History
from unified_cache.core.integrity import check_integrity
from unified_cache.core.node import FULL, STATE, WINDOW, Node
from unified_cache.core.policies.base import previous_point
from unified_cache.core.tier import Lock, Tier
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


class Cache(HostSurface):
    """A node handle is a core `Node`, and a lock's receipt a core `Lock`."""

    _one_state_in: float = 0
    """A fork's state may take the place of the prompt end's, if they are closer than this."""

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
        if params.enable_metrics:
            self.init_metrics_collector()
        self._new_policy = choose_policy(params)
        self._pools = pools
        self._shape = pools.shape
        self._snapshots = Snapshots(pools, params.enable_mamba_extra_buffer, self._evict_a_state)
        self._state_grid = mamba_checkpoint_grid(self.page_size) if self._shape.has_state else 0
        self._replays_window = params.decoder_swa_bounded_replay
        self._rebuilds_window = is_unified_kv_triton()
        self._describe_components()
        self.reset()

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

    def supports_swa(self) -> bool:
        return bool(self._shape.windows) or self._pools.all_window

    def supports_mamba(self) -> bool:
        return self._shape.has_state

    # Matching

    def match_prefix(self, params: Any) -> Any:
        if self.session.slots and (held := self.session.try_match_prefix(params)) is not None:
            return held
        key, req, host = self._pools.key(params.key), params.req, self._host
        node, kv_depth = self._tier.match(key)
        if host is not None and self._shape.has_state:
            while node in host.loading:  # its state cannot be copied yet
                node = previous_point(node)
        restores = req is not None and params.cow_mamba and self._shape.has_state
        if req is not None:
            self._usage.wish(node)
        if restores:
            node = self._restore_state(params, node)

        best: Node | HostHit = node
        depth, from_host = node.end, {}
        if host is not None:
            point, host_depth = host.match(key, depth)
            kv_depth = max(kv_depth, host_depth)
            if point is not None:
                best, depth, missing = HostHit(point, depth), point.end, point.end - depth
                from_host = {
                    "host_hit_length": missing,
                    "mamba_host_hit_length": int(self._shape.has_state),
                    **self._window_host_hits([min(w.length, missing) for w in host.tier.windows]),
                }

        state_fork = kv_depth - kv_depth % self._state_grid if self._state_grid else 0
        if req is not None:
            visit = self._visit(req)
            visit.kv_depth = kv_depth
            if restores and not visit.admitted:
                # The scheduler must know now where to track; other forks can wait for admission.
                self._usage.survey(visit, key, node, depth, kv_depth)
                state_fork = self._choose_state_fork(visit)
        return MatchResult(
            device_prefix_len=node.end,
            last_device_node=node,
            last_host_node=best,
            best_match_node=best,
            full_kv_hit_length=kv_depth,
            swa_branching_seqlen=kv_depth if kv_depth > depth and self._shape.windows else None,
            mamba_branching_seqlen=state_fork if state_fork > depth else None,
            **from_host,
        )

    def _choose_state_fork(self, visit: Visit) -> int:
        """Where to track a state for other requests, or 0."""
        fork, visit.passed_fork = visit.fork - visit.fork % self._state_grid, 0
        rivals = fork > visit.hit and visit.length - fork < self._one_state_in
        if rivals and not self._policy.prefers_fork(visit, fork):
            fork, visit.passed_fork = 0, fork
        return fork

    @abstractmethod
    def _window_host_hits(self, tokens: list[int]) -> dict[str, Any]:
        """The fields of a `MatchResult` that say how much of each window a load takes."""

    def _reprefill_tail(self, req: Any) -> int:
        """How many tokens a model that rebuilds its window must compute again."""
        replays = self._replays_window and not self.session.will_lend_record(req)
        restored = self._host is not None and self._host.tier.windows
        if replays or (self._rebuilds_window and not restored):
            return max(self._shape.windows, default=0)
        return 0

    def _restore_state(self, params: Any, node: Node) -> Node:
        """Stage the copy of the node's state. With no slot to copy it to, the match is a miss."""
        kv = params.req.kv
        if node.end and not kv.holds_mamba and not getattr(params, "defer_cow_slot", False):
            slot = self._pools.take_state()
            if slot is None:
                lock = self._tier.lock(node)
                slot = self._snapshots.new_slot()
                self._tier.unlock(lock)
            if slot is None:
                node = self.root_node
            else:
                kv.mamba_pool_idx = slot[0]
        if node.end:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = self._tier.states.slots[node], False
        elif kv.mamba_cow_src_index is not None:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = None, kv.holds_mamba
        return node

    def touch_prefix(self, key: Any) -> None:
        self._usage.wish(self._tier.match(self._pools.key(key))[0])

    def path_device_indices(self, node: Node) -> Tensor:
        return concatenate(self._tier.tree.pieces(node) or [self._pools.no_slots])

    def prefix_device_indices(self, req: Any) -> Tensor:
        path = self.path_device_indices(req.last_node)
        return path if req.prefix_len == req.last_node.end else path[: req.prefix_len]

    # Locks

    def lock(self, node: Any) -> Any:
        # Host hits and streaming sessions have handles of their own, with nothing to lock here.
        return TreeLock(node, self._tier.lock(node)) if isinstance(node, Node) else None

    def unlock(self, lock: Any) -> None:
        if lock is not None:
            self._tier.unlock(lock.receipt)
            self._pools.free(self._tier)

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
            self._pools.free(self._tier)

    def release_swa_prefix_lock(self, req: Any) -> None:
        # The scheduler counts decode steps against one window, but the lock may have moved since.
        length, anchor = req.kv.kv_committed_len, req.kv.cache_protected_len
        if all(length - window >= anchor for window in self._shape.windows):
            self.release_swa((self.session.borrowed_slot(req) or req).lock)

    # A request's life

    def maybe_hand_to_session(self, req: Any) -> None:
        """Called once a chunk has its slots: the first sure sign that a match is really used."""
        if isinstance(req.last_node, Node):
            self._admit(req)
        self.session.take(req)

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        if req.session is None or not self.session.try_checkpoint(req, up_to=up_to):
            self.checkpoint_into_tree(req, up_to=up_to)

    def checkpoint_into_tree(self, req: Any, *, up_to: int) -> None:
        req.last_node = self.root_node if req.lock is None else req.lock.node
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

    def swa_retain_floor(self, req: Any, *, window: int | None = None) -> int | None:
        """A tracked state is only worth storing with the window before it."""
        tracked = req.kv.mamba_last_track_seqlen
        if tracked is None or not (self._shape.has_state and self._shape.windows):
            return None
        return tracked - (window or self._shape.windows[0])

    @staticmethod
    def _visit(req: Any) -> Visit:
        # Kept on the request, since nothing tells us when one is dropped from the queue.
        visit = getattr(req, "unified_cache_visit", None)
        if visit is None:
            visit = req.unified_cache_visit = Visit(req.priority or 0)
        return visit

    def _end_visit(self, req: Any) -> None:
        self._policy.released(self._visit(req))
        req.unified_cache_visit = None

    def _admit(self, req: Any) -> Visit:
        visit = self._visit(req)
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

    # Eviction

    def _evict(
        self, amounts: list[tuple[int, int]], satisfied: Callable[[], bool] | None = None
    ) -> list[int]:
        """Evict up to an amount from each pool in turn. Return what every pool has given up."""
        tier, started = self._tier, perf_counter()
        if self._host is not None:
            self._host.before_evicting(amounts)
        before = [component.size for component in tier.components]
        targets = [(pool, before[pool] - amount) for pool, amount in amounts if amount > 0]
        if satisfied is None:
            for pool, target in targets:
                tier.evict(pool, tier.components[pool].size - target)
            self._free_evicted()
        else:
            while not satisfied() and (next_pool := self._next_pool(targets)) is not None:
                tier.evict(next_pool, 1)
                self._free_evicted()
        freed = [size - part.size for size, part in zip(before, tier.components, strict=True)]
        self.update_eviction_metrics(freed[FULL], started)
        return freed

    def _next_pool(self, targets: list[tuple[int, int]]) -> int | None:
        tier = self._tier
        ranks = [
            (victim.shield, self._policy.rank(pool, victim), pool)
            for pool, target in targets
            if tier.components[pool].size > target
            and pool in tier.queues
            and (victim := tier.queues[pool].first())
        ]
        if not ranks:
            return None
        return (min(ranks) if self._policy.ranks_across_pools else ranks[0])[-1]

    def _free_evicted(self) -> None:
        if self._host is not None:
            self._host.settle()
        self._pools.free(self._tier)

    @abstractmethod
    def _evict_a_state(self) -> None:
        """Make room for one more state, if anything can be evicted."""

    # Accounting

    def full_evictable_size(self) -> int:
        tree = self._tier.tree
        return 0 if self._pools.all_window else tree.size - tree.locked

    def full_protected_size(self) -> int:
        return 0 if self._pools.all_window else self._tier.tree.locked

    def evictable_size(self) -> int:
        tree = self._tier.tree
        return tree.size - tree.locked

    def protected_size(self) -> int:
        return self._tier.tree.locked

    def mamba_evictable_size(self) -> int:
        return self._tier.evictable(STATE)

    def mamba_protected_size(self) -> int:
        return self._tier.states.locked

    def total_size(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        return self._tier.tree.size, sum(part.size for part in self._tier.components[STATE:])

    # Diagnostics

    def all_values_flatten(self) -> Tensor:
        return torch.cat([self._pools.no_slots, *(node.kv for node in self._tier.tree.nodes())])

    def all_mamba_values_flatten(self) -> Tensor:
        return torch.cat([self._pools.no_slots, *self._tier.states.slots.values()])

    def sanity_check(self) -> None:
        check_integrity(self._tier)
        if self._host is not None:
            check_integrity(self._host.tier)

    def available_and_evictable_str(self) -> str:
        names = {FULL: "FULL tokens", STATE: "mamba states"}
        return (
            "".join(
                f"Cached {names.get(pool, f'tokens of window {pool - WINDOW}')}: "
                f"{part.size - part.locked} evictable, {part.locked} locked\n"
                for pool, part in enumerate(self._tier.components)
                if pool != STATE or self._shape.has_state
            )
            + f"Available tokens: {self.token_to_kv_pool_allocator.available_size()}\n"
        )

    def pretty_print(self) -> None:
        for node in self._tier.tree.nodes():
            point = node.kind.name.lower() if node.resumable else "-"
            print(f"{node} parent={node.parent.id} locks={node.locks} resume point={point}")
        print(self.available_and_evictable_str(), end="")


def _aborted(req: Any) -> bool:
    return req.finished_reason.to_json()["type"] == "abort"
