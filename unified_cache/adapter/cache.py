"""SGLang's prefix-cache interface, as far as it is the same in every supported version."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.base_prefix_cache import (
    BasePrefixCache,
    DecLockRefResult,
    InsertResult,
    MatchResult,
    TreeLock,
)
from sglang.srt.runtime_context import mamba_checkpoint_grid
from torch import Tensor

from unified_cache.adapter.adoption import adopt
from unified_cache.adapter.checkpoints import Checkpoints
from unified_cache.adapter.pools import Pools, concatenate
from unified_cache.adapter.settings import choose_policy
from unified_cache.adapter.snapshots import Snapshots
from unified_cache.core.history import History
from unified_cache.core.integrity import check_integrity
from unified_cache.core.node import FULL, STATE, WINDOW, Kind, Node
from unified_cache.core.tier import Lock, Tier
from unified_cache.core.usage import Usage
from unified_cache.core.visit import Visit


class Receipt(NamedTuple):
    lock: Lock

    def to_dec_params(self) -> Lock:
        return self.lock


class Cache(BasePrefixCache):
    """A node handle is a core `Node`, and a lock's receipt a core `Lock`."""

    def __init__(self, params: Any, pools: Pools) -> None:
        self.req_to_token_pool = params.req_to_token_pool
        self.token_to_kv_pool_allocator = params.token_to_kv_pool_allocator
        self.page_size = params.page_size
        self.disable = False
        self._params = params
        self._pools = pools
        self._shape = pools.shape
        self._snapshots = Snapshots(pools, params.enable_mamba_extra_buffer, self._evict_a_state)
        self._state_grid = mamba_checkpoint_grid(self.page_size) if self._shape.has_state else 0
        self._no_slots = torch.empty(0, dtype=torch.int64, device=self.req_to_token_pool.device)
        self.reset()

    def reset(self) -> None:
        """Forget everything. The caller clears the pools."""
        allocator = self.token_to_kv_pool_allocator
        history = History(self.page_size, getattr(allocator, "size_full", allocator.size))
        self._policy = choose_policy(self._params)
        self._tier = Tier(self._shape, self._policy.rank, torch.cat)
        self._usage = Usage(self._tier, history)
        self._checkpoints = Checkpoints(self._usage, self._pools, self._snapshots)
        self.root_node = self._tier.tree.root

    def supports_swa(self) -> bool:
        return bool(self._shape.windows)

    def supports_mamba(self) -> bool:
        return self._shape.has_state

    # Matching

    def match_prefix(self, params: Any) -> Any:
        key, req = self._pools.key(params.key), params.req
        node, kv_depth = self._tier.match(key)
        fork = kv_depth
        if req is not None:
            self._usage.wish(node)
            visit = self._visit(req)
            visit.kv_depth = kv_depth
            if params.cow_mamba and self._shape.has_state:
                node = self._restore_state(params, node)
                # The scheduler must know now where to track; other forks can wait for admission.
                self._usage.survey(visit, key, node.end, kv_depth)
                fork = visit.fork
        state_fork = fork - fork % self._state_grid if self._state_grid else 0
        return MatchResult(
            device_prefix_len=node.end,
            last_device_node=node,
            last_host_node=node,
            best_match_node=node,
            full_kv_hit_length=kv_depth,
            swa_branching_seqlen=kv_depth if kv_depth > node.end and self._shape.windows else None,
            mamba_branching_seqlen=state_fork if state_fork > node.end else None,
        )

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
        return concatenate(self._tier.tree.pieces(node) or [self._no_slots])

    def prefix_device_indices(self, req: Any) -> Tensor:
        path = self.path_device_indices(req.last_node)
        return path if req.prefix_len == req.last_node.end else path[: req.prefix_len]

    # Locks

    def lock(self, node: Node) -> Any:
        return TreeLock(node, self._tier.lock(node))

    def unlock(self, lock: Any) -> None:
        if lock is not None:
            self._tier.unlock(lock.receipt)
            self._pools.free(self._tier)

    def inc_lock_ref(self, node: Node) -> Receipt:
        return Receipt(self._tier.lock(node))

    def dec_lock_ref(self, node: Node, params: Lock | None = None) -> Any:
        whole = Lock(node, self.supports_swa(), node in self._tier.states.locks)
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
            self.release_swa(req.lock)

    # A request's life

    def maybe_hand_to_session(self, req: Any) -> None:
        """Called once a chunk has its slots: the first sure sign that a match is really used."""
        self._admit(req)

    def checkpoint(self, req: Any, *, up_to: int, **_: Any) -> None:
        self._checkpoints.take(req, self._admit(req), up_to)

    def advance_unpublished_req(self, req: Any) -> None:
        self._checkpoints.retire_windows(req, req.extend_end - self._pools.bigram)

    def claim_kv_row(self, req: Any) -> bool:
        if req.last_node is not None:
            self._usage.touch(req.last_node)
        return False

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        req.unified_cache_visit = None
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

    def _admit(self, req: Any) -> Visit:
        visit = self._visit(req)
        if not visit.admitted:
            if req.last_node is None:
                req.last_node = self.root_node
            node = req.last_node
            key = self._pools.request_key(req, max(len(req.full_untruncated_fill_ids) - 1, 0))
            if not visit.chain or visit.hit != node.end:
                self._usage.survey(visit, key, node.end, visit.kv_depth)
            self._usage.admit(visit, key, node)
        return visit

    def insert(self, params: Any) -> Any:
        """Store a prefix that no request holds. The cache owns the given slots afterwards."""
        tier, pools, key = self._tier, self._pools, self._pools.key(params.key)
        end = key.length - key.length % self.page_size
        if self._shape.has_state and (params.mamba_value is None or end != key.length):
            raise ValueError("insert needs the mamba state at the end of a key of whole pages.")
        shared = tier.tree.descend(self.root_node, key, end)[1]
        if not end:
            return InsertResult(prefix_len=0, last_device_node=self.root_node)
        anchor = tier.tree.cut(*tier.tree.descend(self.root_node, key, params.prev_prefix_len))
        firsts = [window.first(end) for window in tier.windows]
        for window, first in zip(tier.windows, firsts, strict=True):
            if window.live_from(anchor, first) > first:
                raise ValueError("insert needs the window before prev_prefix_len to be cached.")
        row, starts = params.value.clone(), [max(first, anchor.end) for first in firsts]
        for number, start in enumerate(starts):
            if start > anchor.end:
                pools.free_window(number, row[anchor.end : start])
        node = adopt(tier, pools, anchor, key, end, row, starts)
        had_state = node in tier.states.slots
        visit = Visit(params.priority, chain=self._usage.history.chain(key))
        self._usage.stamp(visit, key, node, Kind.PROMPT_END)
        lock = tier.lock(node)
        tier.mark(node, firsts, None if had_state else params.mamba_value)
        tier.unlock(lock)
        pools.free(tier)
        return InsertResult(prefix_len=shared, last_device_node=node, mamba_exist=had_state)

    # Eviction

    def _evict(
        self, amounts: Iterable[tuple[int, int]], satisfied: Callable[[], bool] | None = None
    ) -> list[int]:
        """Evict up to an amount from each pool in turn. Return what every pool has given up."""
        tier = self._tier
        before = [component.size for component in tier.components]
        for pool, amount in amounts:
            component, target = tier.components[pool], before[pool] - amount
            if satisfied is None:
                if amount > 0:
                    tier.evict(pool, component.size - target)
                continue
            while component.size > max(target, component.locked) and not satisfied():
                tier.evict(pool, 1)
                self._pools.free(tier)
        self._pools.free(tier)
        return [size - part.size for size, part in zip(before, tier.components, strict=True)]

    @abstractmethod
    def _evict_a_state(self) -> None:
        """Make room for one more state, if anything can be evicted."""

    # Accounting

    def full_evictable_size(self) -> int:
        tree = self._tier.tree
        return tree.size - tree.locked

    def full_protected_size(self) -> int:
        return self._tier.tree.locked

    evictable_size = full_evictable_size
    protected_size = full_protected_size

    def mamba_evictable_size(self) -> int:
        return self._tier.evictable(STATE)

    def mamba_protected_size(self) -> int:
        return self._tier.states.locked

    def total_size(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        return self._tier.tree.size, sum(part.size for part in self._tier.components[STATE:])

    # Diagnostics

    def all_values_flatten(self) -> Tensor:
        return torch.cat([self._no_slots, *(node.kv for node in self._tier.tree.nodes())])

    def all_mamba_values_flatten(self) -> Tensor:
        return torch.cat([self._no_slots, *self._tier.states.slots.values()])

    def sanity_check(self) -> None:
        check_integrity(self._tier)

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
