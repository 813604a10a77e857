"""A request's checkpoints, after each chunk of its prefill and when it finishes.

`Planner` decides where they go, `Inserter` hands the request's slots to the tree, and `Checkpoints`
runs the two. The work is in proportion to what is new since the request's last checkpoint.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import inf

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, InsertResult, TreeLock
from torch import Tensor

from unified_cache.cache.breakpoints import near_end
from unified_cache.cache.decode import RequestWindows
from unified_cache.cache.evict import Evictor
from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Duplicates, Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.cache.states import RequestStates, TrackedState
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node
from unified_cache.core.tree.slots import WINDOW, Untracked
from unified_cache.core.tree.tier import Lock
from unified_cache.core.tree.tree import undo_shortcut
from unified_cache.engine.pools import concatenate, own_copy
from unified_cache.engine.request import Req
from unified_cache.engine.role import Role


class Checkpoint(Untracked):
    depth: int
    kind: Kind | None
    """None hands over the KV without making a resume point."""
    window_starts: list[int]
    state: TrackedState | None = None
    """The state to take from the request, unless the tree has one there."""


class Planner:
    """Works out which checkpoints are possible, and asks the policy about a chunk's end.

    With states, only the position at which the scheduler has tracked one is possible. Without, a
    request leaves one at a fork, a breakpoint and its prompt's end, and where its chunk or output
    ends.
    """

    def __init__(
        self,
        *,
        windows: RequestWindows,
        states: RequestStates,
        usage: Usage,
        setup: Setup,
        role: Role,
    ) -> None:
        self.role = role
        self._windows = windows
        self._states = states
        self._usage = usage
        self._device = windows.device
        self._pools = setup.pools
        self._counters = setup.monitor.counters
        self._placement = usage.policy.placement
        # A chunk that is shorter than this tracks no state.
        self._tracking_grid = setup.state_grid if setup.tracks_states else 0
        self._near_end = near_end(setup)
        shape = self._device.shape
        can_choose = setup.tracks_states if shape.has_state else not shape.resumes_anywhere
        has_margins = can_choose and not usage.policy.keeps_to_stock
        # A prefill holds its margin's window slots to its end, and still needs room for a chunk.
        has_own_pool = shape.windows and not shape.slot_bytes
        room = setup.capacity[WINDOW] if has_own_pool else inf
        self._longest_margin = room - max(shape.windows, default=0) - 2 * shape.page
        self._chunk = setup.chunk
        self._margin_step = setup.checkpoint_step if has_margins else 0

    def place_margin(self, req: Req, attempt: Attempt, start: int) -> None:
        """Let the policy move the prompt's point back from its end. The prefill is at `start`."""
        if self._margin_step:
            prompt = 0 if req.output_ids else len(req.origin_input_ids) - self._pools.bigram
            step, longest = self._margin_step, self._longest_margin
            self._placement.place_margin(attempt, prompt, start, step, longest)

    def track_margin(self, req: Req, attempt: Attempt, start: int) -> None:
        """The scheduler tracks one position for us at a time, and a fork comes first."""
        tracked = req.mamba_branching_seqlen or 0
        if self._margin_step and (tracked <= start or tracked == attempt.margin_depth):
            self.place_margin(req, attempt, start)
            req.mamba_branching_seqlen = attempt.margin_depth or None

    def track_for_followers(self, req: Req, attempt: Attempt, start: int) -> None:
        """Followers come before a margin, and before a fork in the same chunk."""
        tracked, depth = req.mamba_branching_seqlen or 0, attempt.followed_to
        if depth > start and not start < tracked <= depth - self._chunk:
            req.mamba_branching_seqlen = depth

    def plan(self, req: Req, attempt: Attempt, key: Key, finished: bool) -> Iterable[Checkpoint]:
        """Shallowest first. Insert each before asking for the next, which builds on it."""
        if self.role is Role.UNCACHED_DECODE:
            return ()
        if self._pools.has_state:
            checkpoint = self._at_state(req, attempt, key, finished)
            points: Iterable[Checkpoint] = () if checkpoint is None else (checkpoint,)
        else:
            points = self._without_states(req, attempt, key, finished)
        if self.role is Role.PREFILL and not finished:
            return chain(points, self._before_sending(req, key))
        return points

    def _before_sending(self, req: Req, key: Key) -> Iterator[Checkpoint]:
        """SGLang sends the chunk next, so its duplicates must go now, resume point or not."""
        end = key.length - key.length % self._pools.page
        if end > req.kv.cache_protected_len:
            earliest = min(self._windows.earliest_hit(req, key.length), end)
            if (starts := self._window_starts(req, end, earliest)) is not None:
                yield Checkpoint(end, None, starts)

    def _at_state(self, req: Req, attempt: Attempt, key: Key, finished: bool) -> Checkpoint | None:
        state = self._states.latest(req, key.length, finished)
        if state is None or state.depth <= req.kv.cache_protected_len:
            return None
        depth, prompt = state.depth, len(req.origin_input_ids)
        if depth == attempt.margin_depth and depth > attempt.fork:
            kind = Kind.PROMPT_END
        elif attempt.breakpoints and attempt.is_breakpoint(depth):
            kind = Kind.PROMPT_END if prompt - depth <= self._near_end else Kind.FORK
        elif depth == req.mamba_branching_seqlen:
            kind = Kind.FORK
        elif depth > prompt:
            kind = Kind.OUTPUT_END if finished else Kind.CHUNK_END
        elif key.length >= prompt or prompt - key.length < self._tracking_grid:
            kind = Kind.PROMPT_END
        else:
            kind = Kind.CHUNK_END
        if not self._is_wanted(req, attempt, key, depth, kind):
            return None
        if (starts := self._window_starts(req, depth, depth)) is None:
            return None
        node, shared = self._device.tree.descend(req.last_node, key, depth)
        has_point = node.resumable and node.end == shared == depth
        return Checkpoint(depth, kind, starts, None if has_point else state)

    def _without_states(
        self, req: Req, attempt: Attempt, key: Key, finished: bool
    ) -> Iterator[Checkpoint]:
        """Any position is possible, as long as the request still has the window before it."""
        prompt, page = len(req.origin_input_ids) - self._pools.bigram, self._pools.page
        end = key.length - key.length % page
        stops = {
            end: Kind.OUTPUT_END if finished else Kind.CHUNK_END,
            attempt.fork - attempt.fork % page: Kind.FORK,
            attempt.followed_to: Kind.FORK,
        }
        if self.role is not Role.DECODE:  # which has only the last window
            for depths in attempt.breakpoints:
                stops[depths[-1] // page * page] = Kind.FORK
        stops[prompt - prompt % page] = Kind.PROMPT_END
        for depth in sorted(stops):
            due, kind = req.kv.cache_protected_len < depth <= end, stops[depth]
            if due and self._is_wanted(req, attempt, key, depth, kind):
                earliest = depth
                if depth <= prompt and self._device.windows:
                    earliest = min(self._windows.earliest_hit(req, prompt), depth)
                elif kind == Kind.OUTPUT_END:
                    earliest = max(key.length - self._placement.output_margin(), 0) // page * page
                # A client may send back only part of the output.
                starts = self._window_starts(req, depth, earliest, kind == Kind.OUTPUT_END)
                if starts is not None:
                    yield Checkpoint(depth, kind, starts)

    def _is_wanted(self, req: Req, attempt: Attempt, key: Key, depth: int, kind: Kind) -> bool:
        if kind == Kind.CHUNK_END and self._device.windows and not self._windows.frees_early:
            return True  # only in the tree can the prefill's window slots be evicted
        return self._usage.wants(attempt, key, req.last_node, depth, kind)

    def _window_starts(
        self, req: Req, depth: int, earliest: int, keep_all: bool = False
    ) -> list[int] | None:
        """Where each window begins, so that a request can resume from `earliest` to `depth`.

        None if the request has freed a part of the window before `depth`. With `keep_all`, the
        point keeps all window slots that the request still has, unless the pool is short.
        """
        starts = []
        for number, window in enumerate(self._device.windows):
            start = window.start_for(depth)
            if self._device.shape.needs_windows:
                own, wanted = self._pools.window_start(req.kv, number), window.start_for(earliest)
                if not self._windows.frees_early or (
                    keep_all and not self._placement.is_short(WINDOW + number)
                ):
                    wanted = min(wanted, own)
                if own == req.kv.cache_protected_len:
                    own = window.live_from(req.last_node, wanted)
                if own > start:
                    self._counters.no_room += 1
                    return None
                start = max(own, wanted)
            starts.append(start)
        return starts


class Inserter:
    """The one way into the device's tree. It moves a row's slots there, and gives up duplicates.

        0            anchor          shared            end
        | the tree's | both have it  | only the request | the request's, still
                       its copy is     the tree adopts
                       a duplicate     these slots

    The tree adopts window slots too wherever it has none, the middle part included.
    """

    def __init__(
        self, *, reclaimer: Reclaimer, windows: RequestWindows, states: RequestStates, usage: Usage
    ) -> None:
        self.device, self.host = reclaimer.device, reclaimer.host
        self.usage = usage
        self._reclaimer = reclaimer
        self._pools = reclaimer.pools
        self._windows = windows
        self._states = states
        skips_lock = envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get()
        self._locks_states = windows.locks_snapshots and not skips_lock

    def hand_over(
        self, req: Req, attempt: Attempt, key: Key, checkpoint: Checkpoint, finished: bool
    ) -> Node | None:
        """Take a checkpoint, and move the request's lock there. None if no state slot is free."""
        kv, state = req.kv, None
        if checkpoint.state is not None:
            self.unlock_state(req)  # so that the old state can be evicted to make room
            if (state := self._states.take(req, checkpoint.state, finished)) is None:
                return None
        starts = []
        for number, start in enumerate(checkpoint.window_starts):
            starts.append(self._windows.retire(kv, number, start))
        row = self._pools.row(kv)
        lock = self._put(checkpoint, attempt, key, req.last_node, row, starts, state, req)

        before, req.lock, req.last_node = req.lock, TreeLock(lock.node, lock), lock.node
        self._pools.protect(kv, checkpoint.depth)
        if before is not None:
            self.device.unlock(before.receipt)
        return lock.node

    def unlock_state(self, req: Req) -> None:
        """Unlock the state that the request resumed from. Its copy is on the stream by now."""
        if req.lock is not None:
            self.device.unlock_state(req.lock.receipt)

    def insert(self, key: Key, params: InsertParams) -> InsertResult:
        """Cache a prefix that belongs to no request. The cache owns the given slots afterwards."""
        device, tree = self.device, self.device.tree
        end = key.length - key.length % device.shape.page
        if device.shape.has_state and (params.mamba_value is None or end != key.length):
            raise ValueError("insert needs the mamba state at the end of a key of whole pages.")
        if not end:
            return InsertResult(prefix_len=0, last_device_node=tree.root)
        node, shared = tree.descend(tree.root, key, end)
        had_state = node.end == shared == end and node.state is not None
        anchor = tree.cut(*tree.descend(tree.root, key, params.prev_prefix_len))
        starts = [window.start_for(end) for window in device.windows]
        for window, start in zip(device.windows, starts, strict=True):
            if window.live_from(anchor, start) > start:
                raise ValueError("insert needs the window before prev_prefix_len to be cached.")
        row, own_starts = params.value.clone(), [max(start, anchor.end) for start in starts]
        for number, start in enumerate(own_starts):
            if start > anchor.end:
                self._reclaimer.give_up_window(number, row[anchor.end : start])
        checkpoint = Checkpoint(end, Kind.PROMPT_END, starts)
        state = None if had_state else params.mamba_value
        lock = self._put(checkpoint, Attempt(params.priority), key, anchor, row, own_starts, state)
        device.unlock(lock)
        return InsertResult(prefix_len=shared, last_device_node=lock.node, mamba_exist=had_state)

    def _put(
        self,
        checkpoint: Checkpoint,
        attempt: Attempt,
        key: Key,
        anchor: Node,
        row: Tensor,
        own_window_starts: Sequence[int],
        state: Tensor | None,
        req: Req | None = None,
    ) -> Lock:
        """The tree takes the row from `anchor` on, and the state. Return a lock on the new end."""
        device, depth, kind = self.device, checkpoint.depth, checkpoint.kind
        node, duplicates = self._adopt(anchor, key, depth, row, own_window_starts)
        if duplicates is not None:
            self._reclaimer.give_up_duplicates(duplicates, req)
        if kind is None:
            return device.lock(node, False, checkpoint.window_starts)
        self.usage.checkpoint(attempt, key, node, kind)
        if state is not None:
            device.states.put(node, state)
        lock = device.lock(node, self._locks_states)  # first, so that the point is not queued
        device.make_point(node, checkpoint.window_starts)
        return lock

    def _adopt(
        self, anchor: Node, key: Key, end: int, row: Tensor, window_starts: Sequence[int]
    ) -> tuple[Node, Duplicates | None]:
        """Return the node at `end`, and the duplicates. The row has window slots from
        `window_starts` on.
        """
        tree = self.device.tree
        node = tree.cut(*tree.descend(anchor, key, end))
        shared, duplicates = node.end, None
        if shared > anchor.end:
            duplicates = self._share(anchor.end, node, row, window_starts)
        if shared < end:
            node = tree.append(node, key, end, own_copy(row[shared:end]))
            for number, start in enumerate(window_starts):
                if start < end:
                    self.device.windows[number].fill(node, max(start, shared))
        return node, duplicates

    def _share(
        self, start: int, node: Node, row: Tensor, window_starts: Sequence[int]
    ) -> Duplicates:
        """Point the row at the tree's slots, from `start` to the node's end."""
        tier = self.device
        kv, windows = own_copy(row[start : node.end]), {}
        for number, (window, first) in enumerate(zip(tier.windows, window_starts, strict=True)):
            done_from, duplicates = node.end, []
            for owner, low, high in window.gaps(node, first):
                if high < done_from:
                    duplicates.append(kv[high - start : done_from - start])
                done_from = low
                self._fill_gap(number, owner, low, kv[low - start : high - start])
            if first < done_from:
                duplicates.append(kv[first - start : done_from - start])
            if duplicates:
                windows[number] = concatenate(duplicates)
        row[start : node.end] = concatenate(tier.tree.pieces(node, start))
        return Duplicates(start, kv, windows)

    def _fill_gap(self, window: int, owner: Node, start: int, ours: Tensor) -> None:
        """Give a node the window slots of `ours`. Those FULL slots then have no window slots."""
        undo_shortcut(owner)
        head = start - owner.start
        tail = head + ours.numel()
        theirs = owner.kv[head:tail]
        if owner.locks or len(self.device.windows) > 1:
            self._reclaimer.move_window(window, ours, theirs)
        else:
            # Trading FULL slots changes no FULL-to-SWA mapping, which a forward pass may read.
            owner.kv = torch.cat([owner.kv[:head], ours, owner.kv[tail:]])
            ours.copy_(theirs)
        self.device.windows[window].fill(owner, start)


class Checkpoints:
    def __init__(
        self,
        *,
        planner: Planner,
        inserter: Inserter,
        windows: RequestWindows,
        evictor: Evictor,
        hints: Hints,
        setup: Setup,
    ) -> None:
        self._planner = planner
        self._inserter = inserter
        self._windows = windows
        self._evictor = evictor
        self._hints = hints
        self._pools = pools = setup.pools
        self._counters = setup.monitor.counters
        self._states_per_path = pools.states_per_path() if pools.has_state else -1

    def take(self, req: Req, attempt: Attempt, up_to: int) -> None:
        """The request has computed its first `up_to` tokens."""
        pools, inserter, finished = self._pools, self._inserter, req.finished()
        key = pools.request_key(req, pools.cacheable_length(req, up_to))
        if finished:
            attempt.generated = len(req.output_ids)
        elif self._planner.role is Role.DECODE:
            self._windows.retire_unwritten(req.kv)

        if req.last_node.end != req.kv.cache_protected_len:
            self._counters.no_room += 1  # its row does not continue from its lock
        else:
            for checkpoint in self._planner.plan(req, attempt, key, finished):
                if (node := inserter.hand_over(req, attempt, key, checkpoint, finished)) is None:
                    self._counters.no_room += 1
                elif checkpoint.kind is not None:
                    self._after_point(attempt, node)
            self._clear_marks(req, key.length - key.length % pools.page)
            if finished:
                prompt = len(req.origin_input_ids) - pools.bigram
                inserter.usage.policy.completed(
                    attempt, req.last_node, prompt - prompt % pools.page
                )
        if not finished:
            self._go_on(req, attempt, key.length, up_to)

    def _after_point(self, attempt: Attempt, point: Node) -> None:
        if self._inserter.host is not None:
            self._inserter.host.checkpointed(attempt, point)
        if self._hints.retention is not None:
            self._hints.checkpointed(attempt, point)
        if self._states_per_path > 0:
            self._inserter.device.cap_path(point, self._states_per_path)

    def _go_on(self, req: Req, attempt: Attempt, key_length: int, up_to: int) -> None:
        """Prepare for the request's next chunk, or for decoding."""
        self._windows.retire_passed(req, key_length)
        if (left := len(req.origin_input_ids) - up_to) > 0:
            # The next chunk is taken to be as long as this one.
            self._evictor.expect(left - (up_to - req.prefix_len))
            if self._pools.has_state:
                self._planner.track_margin(req, attempt, up_to)
                self._planner.track_for_followers(req, attempt, up_to)
        if not self._windows.locks_snapshots:
            self._inserter.unlock_state(req)
            self._windows.unpin_passed(req)

    def _clear_marks(self, req: Req, end: int) -> None:
        """Clear SGLang's notes of where a checkpoint was due."""
        if self._pools.has_state:
            req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None
        elif req.swa_branching_seqlen is not None and req.swa_branching_seqlen <= end:
            req.swa_branching_seqlen = None
