"""Decides where a request leaves checkpoints. It moves no slot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.role import Role
from unified_cache.adapter.snapshots import Snapshot, Snapshots
from unified_cache.adapter.windows import RequestWindows
from unified_cache.core.attempt import Attempt
from unified_cache.core.counters import Counters
from unified_cache.core.key import Key
from unified_cache.core.policies.base import Policy
from unified_cache.core.record import Kind
from unified_cache.core.slots import WINDOW
from unified_cache.core.tier import Tier
from unified_cache.core.untracked import Untracked
from unified_cache.core.usage import Usage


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
