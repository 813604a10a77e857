"""A running or finished request's checkpoint: ask where, store there, and move the request on.

The work is in proportion to what is new since the request's last checkpoint.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, InsertResult, TreeLock
from torch import Tensor

from unified_cache.cache.admit import Margins
from unified_cache.cache.decode import RequestWindows
from unified_cache.cache.evict import Evictor
from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Duplicates, Reclaimer
from unified_cache.cache.states import Snapshot, Snapshots
from unified_cache.core.counters import Counters
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.policies.base import Policy
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node
from unified_cache.core.tree.slots import WINDOW, Untracked
from unified_cache.core.tree.tier import Lock, Tier
from unified_cache.core.tree.tree import undo_shortcut
from unified_cache.engine.pools import Pools, concatenate, own_copy
from unified_cache.engine.request import Req
from unified_cache.engine.role import Role
from unified_cache.host.tier import HostTier


class Checkpoint(Untracked):
    depth: int
    kind: Kind | None
    """None hands over the KV without making a resume point."""
    window_starts: list[int]
    snapshot: Snapshot | None = None
    """The state to take from the request, unless the tree has one there."""


@dataclass(eq=False)
class Placement:
    _device: Tier
    _pools: Pools
    _windows: RequestWindows
    _snapshots: Snapshots
    _usage: Usage
    _policy: Policy
    _counters: Counters
    _role: Role
    _tracking_grid: int
    """A shorter chunk tracks no state. 0 where none is tracked."""

    def plan(self, req: Req, attempt: Attempt, key: Key, finished: bool) -> Iterable[Checkpoint]:
        """Shallowest first. Store each before asking for the next, which builds on it."""
        if self._role is Role.UNCACHED_DECODE:
            return ()
        if self._pools.has_state:
            checkpoint = self._at_snapshot(req, attempt, key, finished)
            points: Iterable[Checkpoint] = () if checkpoint is None else (checkpoint,)
        else:
            points = self._anywhere(req, attempt, key, finished)
        if self._role is Role.PREFILL and not finished:
            return chain(points, self._before_sending(req, key))
        return points

    def _before_sending(self, req: Req, key: Key) -> Iterator[Checkpoint]:
        """SGLang sends the chunk next, so its duplicates must go now, resume point or not."""
        end = key.length - key.length % self._pools.page
        if end > req.kv.cache_protected_len:
            earliest = min(self._windows.earliest_hit(req, key.length), end)
            if (starts := self._window_starts(req, end, earliest)) is not None:
                yield Checkpoint(end, None, starts)

    def _at_snapshot(
        self, req: Req, attempt: Attempt, key: Key, finished: bool
    ) -> Checkpoint | None:
        """With states, only the position that the scheduler has tracked is possible."""
        snapshot = self._snapshots.latest(req, key.length, finished)
        if snapshot is None or snapshot.depth <= req.kv.cache_protected_len:
            return None
        depth, prompt = snapshot.depth, len(req.origin_input_ids)
        if depth == attempt.kept_margin and depth > attempt.fork:
            kind = Kind.PROMPT_END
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
        return Checkpoint(depth, kind, starts, None if has_point else snapshot)

    def _anywhere(
        self, req: Req, attempt: Attempt, key: Key, finished: bool
    ) -> Iterator[Checkpoint]:
        """Any position is possible, as long as the request still has the window before it."""
        prompt, page = len(req.origin_input_ids) - self._pools.bigram, self._pools.page
        end = key.length - key.length % page
        stops = {
            end: Kind.OUTPUT_END if finished else Kind.CHUNK_END,
            attempt.fork - attempt.fork % page: Kind.FORK,
            prompt - prompt % page: Kind.PROMPT_END,
        }
        for depth in sorted(stops):
            due, kind = req.kv.cache_protected_len < depth <= end, stops[depth]
            if due and self._is_wanted(req, attempt, key, depth, kind):
                earliest = depth
                if depth <= prompt and self._device.windows:
                    earliest = min(self._windows.earliest_hit(req, prompt), depth)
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
        """Where each window begins for resuming from `earliest` to `depth`, or None if too late."""
        starts = []
        for number, window in enumerate(self._device.windows):
            start = window.start_for(depth)
            if self._device.shape.needs_windows:
                own, wanted = self._pools.window_start(req.kv, number), window.start_for(earliest)
                if not self._windows.frees_early or (
                    keep_all and not self._policy.is_short(WINDOW + number)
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


# Moves the slots of a row into the tree, and returns those that the tree had already.
#
#     0            anchor          shared            end
#     | the tree's | both have it  | only the request | the request's, still
#                    its copy is     the tree adopts
#                    a duplicate     these slots
#
# The tree adopts window slots too wherever it has none, the middle part included.


class Adoption:
    def __init__(self, tier: Tier, move_window: Callable[[int, Tensor, Tensor], None]) -> None:
        self._tier = tier
        self._move_window = move_window

    def adopt(
        self, anchor: Node, key: Key, end: int, row: Tensor, window_starts: Sequence[int]
    ) -> tuple[Node, Duplicates | None]:
        """Return the node at `end`. The row has window slots from `window_starts` on."""
        tree = self._tier.tree
        node = tree.cut(*tree.descend(anchor, key, end))
        shared, duplicates = node.end, None
        if shared > anchor.end:
            duplicates = self._share(anchor.end, node, row, window_starts)
        if shared < end:
            node = tree.append(node, key, end, own_copy(row[shared:end]))
            for number, start in enumerate(window_starts):
                if start < end:
                    self._tier.windows[number].fill(node, max(start, shared))
        return node, duplicates

    def _share(
        self, start: int, node: Node, row: Tensor, window_starts: Sequence[int]
    ) -> Duplicates:
        """Point the row at the tree's slots, from `start` to the node's end."""
        tier = self._tier
        kv, windows = own_copy(row[start : node.end]), {}
        for number, (window, first) in enumerate(zip(tier.windows, window_starts, strict=True)):
            covered, doubled = node.end, []
            for holder, low, high in window.gaps(node, first):
                if high < covered:
                    doubled.append(kv[high - start : covered - start])
                covered = low
                self._fill_gap(number, holder, low, kv[low - start : high - start])
            if first < covered:
                doubled.append(kv[first - start : covered - start])
            if doubled:
                windows[number] = concatenate(doubled)
        row[start : node.end] = concatenate(tier.tree.pieces(node, start))
        return Duplicates(start, kv, windows)

    def _fill_gap(self, window: int, holder: Node, start: int, ours: Tensor) -> None:
        """Give a node the window slots of `ours`, which then names FULL slots without any."""
        undo_shortcut(holder)
        head = start - holder.start
        tail = head + ours.numel()
        theirs = holder.kv[head:tail]
        if holder.locks or len(self._tier.windows) > 1:
            self._move_window(window, ours, theirs)
        else:
            # Trading FULL slots leaves the mapping that a running forward pass may be reading.
            holder.kv = torch.cat([holder.kv[:head], ours, holder.kv[tail:]])
            ours.copy_(theirs)
        self._tier.windows[window].fill(holder, start)


class Store:
    def __init__(
        self, device: Tier, usage: Usage, reclaimer: Reclaimer, locks_states: bool
    ) -> None:
        self._device = device
        self._usage = usage
        self._reclaimer = reclaimer
        self._locks_states = locks_states
        self._adoption = Adoption(device, reclaimer.move_window)

    def put(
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
        device, depth, kind = self._device, checkpoint.depth, checkpoint.kind
        node, duplicates = self._adoption.adopt(anchor, key, depth, row, own_window_starts)
        if duplicates is not None:
            self._reclaimer.give_up_duplicates(duplicates, req)
        if kind is None:
            return device.lock(node, False, checkpoint.window_starts)
        self._usage.checkpoint(attempt, key, node, kind)
        if state is not None:
            device.states.put(node, state)
        lock = device.lock(node, self._locks_states)  # first, so that the point is not queued
        device.mark(node, checkpoint.window_starts)
        return lock

    def insert(self, key: Key, params: InsertParams) -> InsertResult:
        """Store a prefix that no request holds. The cache owns the given slots afterwards."""
        device, tree = self._device, self._device.tree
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
        lock = self.put(checkpoint, Attempt(params.priority), key, anchor, row, own_starts, state)
        device.unlock(lock)
        return InsertResult(prefix_len=shared, last_device_node=lock.node, mamba_exist=had_state)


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
