"""Turns what requests do into the clocks and the history that policies go by.

KV is used by every request that passes through it. A window or a state is used only when it is
cached and when a request really resumes from it. Probes, refused admissions, duplicates and hits
further down do not count.
"""

from collections.abc import Callable
from functools import partial

from unified_cache.core.counters import Counters
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.history import History
from unified_cache.core.policies.base import Policy
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node, Record
from unified_cache.core.tree.tier import Tier

_MOST_SHORTFALLS = 1 << 14


class Usage:
    def __init__(self, history: History, policy: Policy, counters: Counters) -> None:
        self.policy = policy
        self.clock = 0
        self.on_reach: list[Callable[[Attempt, Node], None]] = [policy.reached]
        """Called as `Policy.reached` is."""
        self._history = history
        self._counters = counters
        # By mark: how deep a prompt has ever been cached, if that is not all that was noted of it.
        self._shortfalls: dict[int, int] = {}

    def look_up(self, attempt: Attempt, key: Key, node: Node, hit: int) -> None:
        """Find a prompt that passes `node` in the history, and leave no trace there."""
        history, block, kv_depth = self._history, self._history.block, attempt.kv_depth
        if attempt.chain is None or attempt.chain.first * block > node.end:
            while node.end and node.record is None:
                node = node.parent
            attempt.chain = history.chain(key, node.record)
        seen, origin = history.recall(attempt.chain, key)
        seen = max(min(seen, key.length), kv_depth, hit)
        if origin is not None and origin.depth < hit:
            origin = None
        attempt.length, attempt.hit, attempt.origin = key.length, hit, origin
        attempt.seen = max(seen, origin.depth) if origin else seen
        # A point that two requests have gone on from is a shared prefix, not a last turn.
        attempt.turn = origin.turn + 1 if origin is not None and origin.reuses < 2 else 0
        # A conversation's next turn also leaves the known path, but nobody will follow it there.
        next_turn = (
            origin is not None
            and origin.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)
            and not origin.reuses
            and seen - origin.depth < 2 * block
        )
        attempt.fork = kv_depth if next_turn else attempt.seen
        if origin is not None and not origin.reuses and 0 < origin.margin_depth <= hit:
            attempt.fork = hit  # it has missed only the margin

    def admit(self, attempt: Attempt, key: Key, node: Node) -> None:
        """The request really resumes from `node`."""
        if attempt.chain is None or attempt.hit != node.end:
            self.look_up(attempt, key, node, node.end)
        assert attempt.chain is not None
        self.clock += 1
        attempt.admitted, attempt.mark = True, self.clock
        attempt.resumes_output = node.kind == Kind.OUTPUT_END
        attempt.follows = self._history.mark(attempt.chain, attempt.seen)
        cached = min(self._shortfalls.get(attempt.follows, attempt.seen), attempt.seen)
        attempt.once_cached = self._shortfalls[attempt.mark] = max(cached, attempt.kv_depth)
        if len(self._shortfalls) > _MOST_SHORTFALLS:
            self._shortfalls = dict(list(self._shortfalls.items())[_MOST_SHORTFALLS // 2 :])
        self._history.note(attempt.chain, key, 0, attempt.mark)
        if attempt.skipped_fork:
            self._decline(attempt, key, attempt.skipped_fork, Kind.FORK)
        if attempt.skipped_end:
            # Without a record there, the next turn would take the prompt's end for a fork too.
            self._record(attempt, key, attempt.skipped_end, Kind.PROMPT_END)
        if node.end:
            node.accessed = node.used = self.clock
            known = node.record
            node.record = self._history.record(attempt.chain, key, node.end, node.kind, known)
            if attempt.origin is None and node.record is known:
                attempt.origin = known  # the point has outlasted the history
            node.record.reuses += 1
        if attempt.origin is not None and attempt.origin is not node.record:
            attempt.origin.reuses += 1
        self._reach(attempt, node)
        self.policy.placement.admitted(attempt, key)
        self.policy.admitted(attempt, node)

    def wants(self, attempt: Attempt, key: Key, anchor: Node, depth: int, kind: Kind) -> bool:
        """Ask the policy about a checkpoint. The request's last one is `anchor`."""
        if kind == Kind.OUTPUT_END:
            attempt.output = max(depth - attempt.length, 1)
        if kind != Kind.CHUNK_END or self.policy.placement.wants_chunk_end(attempt, anchor, depth):
            return True
        self._decline(attempt, key, depth, kind)
        return False

    def checkpoint(self, attempt: Attempt, key: Key, node: Node, kind: Kind) -> None:
        """The request has cached its prefix down to `node`. Call before `Tier.make_point`."""
        self.touch(node)
        node.record = self._record(attempt, key, node.end, kind)
        node.record.lost_to = None
        if node.end >= attempt.length - attempt.length % self._history.block:
            self._shortfalls.pop(attempt.mark, None)
        elif node.end > attempt.once_cached:
            self._shortfalls[attempt.mark] = node.end
        if not node.resumable:
            node.used, node.kind = self.clock, kind
            self.policy.checkpointed(attempt, node)
        if kind == Kind.OUTPUT_END or (kind == Kind.PROMPT_END and attempt.margin_depth):
            record_at = partial(self._record, attempt, key, kind=kind)
            self.policy.placement.note_margin(attempt, key, node.record, record_at)
        self._reach(attempt, node)

    def touch(self, node: Node) -> None:
        """The KV down to `node` is in use."""
        self.clock += 1
        node.accessed = self.clock

    def _decline(self, attempt: Attempt, key: Key, depth: int, kind: Kind) -> None:
        self._counters.declined += 1
        # It is remembered, so that the policy learns if it was wrong.
        self.policy.passed_over(attempt, self._record(attempt, key, depth, kind))

    def _record(self, attempt: Attempt, key: Key, depth: int, kind: Kind) -> Record:
        if attempt.chain is None:
            attempt.chain = self._history.chain(key)
        self._history.note(attempt.chain, key, depth, attempt.mark)
        record = self._history.record(attempt.chain, key, depth, kind)
        if record.turn < attempt.turn:
            record.turn = attempt.turn
        return record

    def _reach(self, attempt: Attempt, node: Node) -> None:
        for listener in self.on_reach:
            listener(attempt, node)
        attempt.point = node


def note_eviction(_: Tier, point: Node, short: int | None) -> None:
    """Remember which pool cost the point, as the reason for a later miss."""
    if point.record is not None:
        point.record.lost_to = short
