"""The sliding window of a running request, which moves on as the request prefills and decodes.

The request owns the window slots that it has computed, and *retires* those that it has passed. Its
lock *pins* the window of the point that it resumed from, until its own window has left that one.
"""

from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsv4.unified_kv_gate import is_unified_kv_triton

from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.core.policies.base import Placement
from unified_cache.core.tree.slots import WINDOW
from unified_cache.engine.request import Req, RequestLock, Row, notes_of

# SGLang asks at every step while slots that it would free are kept. This many go together.
_FREED_AT_ONCE = 64


class RequestWindows:
    def __init__(
        self, *, reclaimer: Reclaimer, placement: Placement, setup: Setup, locks_snapshots: bool
    ) -> None:
        """With `locks_snapshots`, a request keeps its last checkpoint's window and state locked."""
        self.device = device = reclaimer.device
        self.locks_snapshots = locks_snapshots
        # This variable is SGLang's, and on by default.
        self.frees_early: bool = envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS.get()
        self._pools = setup.pools
        self._reclaimer = reclaimer
        self._placement = placement
        self._sessions = setup.sessions
        # Some models compute the last window again after a hit: because a flag says so, or because
        # their window lies in a ring that only a host tier could restore.
        self._replays_window = replays_window = setup.replays_window
        host_has_windows = reclaimer.host is not None and reclaimer.host.tier.windows
        self._rebuilds_window = is_unified_kv_triton() and not host_has_windows
        is_plain = device.shape.needs_windows and not (replays_window or self._rebuilds_window)
        self._pins_slide = is_plain and self.frees_early and not locks_snapshots

    # What a request must keep

    def reprefill_tail(self, req: Req | None) -> int:
        """How many tokens a model that rebuilds its window must compute again."""
        replays = self._replays_window and not self._sessions.will_lend_record(req)
        return max(self._pools.windows, default=0) if replays or self._rebuilds_window else 0

    def hit_if_repeated(self, req: Req, key_length: int) -> int:
        """Where the same prompt, sent again, resumes."""
        depth = key_length - max(self.reprefill_tail(req), 1)
        return depth - depth % self._pools.page

    def earliest_hit(self, req: Req, key_length: int) -> int:
        """The shallowest position that a prompt's window must serve."""
        depth, attempt = self.hit_if_repeated(req, key_length), notes_of(req).attempt
        if attempt is None or self._pools.has_state:
            return depth
        return min(depth, attempt.margin_depth or depth)

    def retain_floor(self, kv: Row, window: int | None) -> int | None:
        """A decoding request keeps the window before its tracked state, or its output's margin."""
        pools = self._pools
        depth = kv.mamba_last_track_seqlen if pools.has_state else self._margin_depth(kv)
        if depth is None or not pools.windows:
            return None
        return max(depth - (window or pools.windows[0]), 0)

    def _margin_depth(self, kv: Row) -> int | None:
        """SGLang's admission leaves no room for a margin, so it must come from what is cached."""
        if not (margin := self._placement.output_margin()):
            return None
        if self._placement.is_short(WINDOW) and self.device.evictable(WINDOW) < margin:
            return None
        return (
            max(kv.kv_committed_len - margin - self._pools.page, 0)
            // _FREED_AT_ONCE
            * _FREED_AT_ONCE
        )

    # Its own slots

    def retire(self, kv: Row, window: int, up_to: int) -> int:
        """Give up the window slots before a page boundary. Return where the rest begin."""
        pools = self._pools
        own = pools.window_start(kv, window)
        if own >= up_to or (start := max(own, pools.window_floor(kv))) >= up_to:
            return own
        self._reclaimer.give_up_window(window, pools.row(kv)[start:up_to])
        kv.set_evicted_seqlen(pools.window_names[window], up_to)
        return up_to

    def retire_passed(self, req: Req, key_length: int) -> None:
        """Give up the window slots that a prefill has left behind."""
        if self.frees_early and self.device.windows:
            depth = self.earliest_hit(req, key_length)
            for number, window in enumerate(self.device.windows):
                self.retire(req.kv, number, window.start_for(depth))

    def retire_unwritten(self, kv: Row) -> None:
        """A prompt has arrived on a decode server, which allocates more window than it is sent."""
        for number, length in enumerate(self._pools.windows):
            start = kv.kv_committed_len - length
            self.retire(kv, number, start - start % self._pools.page)

    # The pinned window

    def unpin(self, lock: RequestLock | None) -> None:
        if lock is not None and self.device.windows:
            lock.swa_released = True
            self.device.unlock_snapshot(lock.receipt)

    def unpin_decoded(self, req: Req) -> None:
        """Unpin if decoding is a whole window past the lock, which SGLang's count may overstate."""
        length, anchor = req.kv.kv_committed_len, req.kv.cache_protected_len
        if all(length - window >= anchor for window in self._pools.windows):
            self.unpin((self._sessions.borrowed_slot(req) or req).lock)

    def slide_pin(self, req: Req, number: int) -> bool:
        """Unpin what a decoding request has passed, so that it holds one window and not two.

        Return whether its window still begins in the tree. SGLang must then leave the cursor be:
        it would move it to the tree's end, and not call again until a whole window later.
        """
        kv, pools = req.kv, self._pools
        if not self._pins_slide or req.lock is None or req.session is not None:
            return False  # a session's next turn may go back
        lock = req.lock.receipt
        if not lock.window_starts or lock.node.end != pools.window_floor(kv):
            return False
        depth = self.hit_if_repeated(req, min(kv.kv_committed_len, req.seqlen - 1))
        if pools.has_state and (tracked := kv.mamba_last_track_seqlen) is not None:
            depth = min(depth, tracked - tracked % pools.page)
        elif (margin_depth := self._margin_depth(kv)) is not None:
            depth = min(depth, margin_depth - margin_depth % pools.page)
        start = min(self.device.windows[number].start_for(depth), lock.node.end)
        self.device.narrow(lock, number, start)
        if start == lock.node.end:
            return False
        name = pools.window_names[number]
        kv.set_evicted_seqlen(name, max(start, kv.get_evicted_seqlen(name)))
        return True

    def unpin_passed(self, req: Req) -> None:
        """Unpin the lock's window once the request's own lies wholly past it."""
        if self.locks_snapshots or req.lock is None or not req.lock.receipt.window_starts:
            return
        lock = req.lock.receipt
        for number in range(len(lock.window_starts)):
            if self._pools.window_start(req.kv, number) <= lock.node.end:
                return
        self.device.unlock_snapshot(lock)
