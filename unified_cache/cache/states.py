"""Moves mamba states between requests and the tree."""

from sglang.srt.runtime_context import get_exec, mamba_track_grid
from torch import Tensor, float32

from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.core.tree.slots import Untracked
from unified_cache.engine.request import Req


class TrackedState(Untracked):
    depth: int
    tracking_slot: int | None
    """Which tracking slot has it, or None for the working slot."""


class RequestStates:
    """A request computes in its *working* slot, and copies its state aside to *tracking* slots."""

    def __init__(self, *, reclaimer: Reclaimer, setup: Setup) -> None:
        self._pools = setup.pools
        self._reclaimer = reclaimer
        self._extra_buffer = setup.tracks_states
        self._make_room = setup.make_room_for_state

    def new_slot(self) -> Tensor | None:
        slot = self.unused_slot()
        if slot is None:
            self._make_room()
            slot = self.unused_slot()
        return slot

    def unused_slot(self) -> Tensor | None:
        """A slot that can be had without an eviction."""
        slot = self._reclaimer.take_spare_state()
        return self._pools.take_state() if slot is None else slot

    def latest(self, req: Req, up_to: int, finished: bool) -> TrackedState | None:
        """The request's deepest state within `up_to` tokens, if a key can end exactly there."""
        kv, rows = req.kv, self._pools.rows
        if not self._extra_buffer:
            if finished and self._is_torn(req):
                return None
            end = kv.kv_committed_len if finished else req.extend_end
            return TrackedState(end, None) if end <= up_to else None

        depth, slot = kv.mamba_last_track_seqlen, kv.mamba_last_track_idx
        if finished and depth is not None and self._was_overwritten(req, depth):
            return None
        if depth is not None and depth > up_to:
            # Speculation ran past the end. The state before it may survive in the other slot.
            if not finished or rows.mamba_ping_pong_track_buffer_size != 2:
                return None
            depth, slot = kv.mamba_prev_track_seqlen, rows.get_mamba_ping_pong_other_idx(slot)
        # In a mixed batch a chunk may start, and so be tracked, off the page grid.
        if depth is None or depth > up_to or depth % self._pools.page:
            return None
        return None if kv.mamba_ping_pong_empty[slot] else TrackedState(depth, slot)

    def _is_torn(self, req: Req) -> bool:
        """Whether ReplaySSM has left the working state's two parts at different positions.

        Decoding moves the conv part at every step, but the temporal part only when a ring of steps
        is flushed. Neither can be moved to meet the other. A prefill leaves them together.
        """
        if self._pools.settle_replay(req.kv):
            return True
        states = self._pools.state_pool()
        # The speculative ring is flushed at every step unless the state is 32-bit.
        return (
            states.replayssm_spec_write_pos is not None
            and states.mamba_cache.temporal.dtype is float32
            and req.kv.kv_committed_len > len(req.origin_input_ids)
        )

    def _was_overwritten(self, req: Req, depth: int) -> bool:
        """Whether a step that overlap launched past the end has tracked into the last state's slot.

        A prefill batch next to a boundary makes the scheduler miss or repeat its swap of the two
        slots, and the next boundary then reuses the slot. By now it has swapped for that boundary,
        so the slot that the step wrote is the one that is not next.
        """
        kv = req.kv
        return (
            len(req.origin_input_ids) < depth < kv.kv_committed_len
            and kv.mamba_next_track_idx != kv.mamba_last_track_idx
            and kv.kv_committed_len % mamba_track_grid(self._pools.page) == 0
            and not get_exec().mamba.enable_mamba_extra_buffer_lazy
        )

    def take(self, req: Req, tracked: TrackedState, finished: bool) -> Tensor | None:
        """Get the state for the tree to own. None if a running request has no slot to spare."""
        kv, pools = req.kv, self._pools
        if finished:
            if tracked.tracking_slot is None:
                state, kv.mamba_pool_idx = kv.mamba_pool_idx.unsqueeze(0).clone(), None
            else:
                at = tracked.tracking_slot
                state = kv.mamba_ping_pong_track_buffer[at : at + 1].clone()
                self._reclaimer.free_request_states(req, keep=at)
            return state
        slot = self.new_slot()
        if slot is None:
            return None
        if self._extra_buffer:
            return pools.donate_state(req, slot)
        pools.copy_state(kv.mamba_pool_idx.unsqueeze(0), slot)
        return slot.clone()  # as a view it would keep the allocator's whole free list
