"""Finds where a prompt can resume."""

from abc import abstractmethod
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import MatchResult
from torch import Tensor

from unified_cache.adapter.host.tier import HostHit
from unified_cache.adapter.parts import Parts, visit_of
from unified_cache.adapter.pools import concatenate
from unified_cache.core.node import Node
from unified_cache.core.policies.base import previous_point
from unified_cache.core.visit import Visit


class Matching(Parts):
    _one_state_in: float = 0
    """A fork's state may take the place of the prompt end's, if they are closer than this."""
    _state_grid: int
    _replays_window: bool
    _rebuilds_window: bool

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
            visit = visit_of(req)
            visit.limit, visit.offered, visit.kv_depth = key.length, node.end, kv_depth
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
