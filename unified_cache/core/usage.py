"""Turns what requests do into the clocks and the history that policies go by."""

from collections.abc import Callable

from unified_cache.core.attempt import Attempt
from unified_cache.core.counters import Counters
from unified_cache.core.history import History
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy
from unified_cache.core.record import Kind, Record
from unified_cache.core.tier import Tier


class Usage:
    def __init__(self, device: Tier, history: History, policy: Policy, counters: Counters) -> None:
        self.clock = 0
        self.on_reach: list[Callable[[Attempt, Node], None]] = [policy.reached]
        """Called as `Policy.reached` is."""
        self._history = history
        self._policy = policy
        self._counters = counters
        device.on_drop += [_note_loss, policy.dropping]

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
        # More followers than that make it a shared prefix, not a conversation's last turn.
        attempt.turn = origin.turn + 1 if origin is not None and origin.reuses < 2 else 0
        # A conversation's next turn also leaves the known path, but nobody will follow it there.
        next_turn = (
            origin is not None
            and origin.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)
            and not origin.reuses
            and seen - origin.depth < 2 * block
        )
        attempt.fork = kv_depth if next_turn else attempt.seen

    def admit(self, attempt: Attempt, key: Key, node: Node) -> None:
        """The request really resumes from `node`."""
        if attempt.chain is None or attempt.hit != node.end:
            self.look_up(attempt, key, node, node.end)
        assert attempt.chain is not None
        self.clock += 1
        attempt.admitted = True
        self._history.note(attempt.chain, key, 0)
        if attempt.passed_fork:
            self._decline(attempt, key, attempt.passed_fork, Kind.FORK)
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
        self._policy.admitted(attempt, node)

    def wants(self, attempt: Attempt, key: Key, anchor: Node, depth: int, kind: Kind) -> bool:
        """Ask the policy about a checkpoint. The request's last one is `anchor`."""
        if kind == Kind.CHUNK_END:
            wanted = self._policy.wants_chunk_end(attempt, anchor, depth)
        elif kind == Kind.OUTPUT_END:
            attempt.output = max(depth - attempt.length, 1)
            wanted = self._policy.wants_output_end(attempt)
        else:
            return True
        if not wanted:
            self._decline(attempt, key, depth, kind)
        return wanted

    def checkpoint(self, attempt: Attempt, key: Key, node: Node, kind: Kind) -> None:
        """The request has stored its prefix down to `node`. Call before marking it."""
        self.touch(node)
        node.record = self._record(attempt, key, node.end, kind)
        node.record.lost_to = None
        if not node.resumable:
            node.used, node.kind = self.clock, kind
            self._policy.stored(attempt, node)
        self._reach(attempt, node)

    def touch(self, node: Node) -> None:
        """The KV down to `node` is in use."""
        self.clock += 1
        node.accessed = self.clock

    def _decline(self, attempt: Attempt, key: Key, depth: int, kind: Kind) -> None:
        self._counters.declined += 1
        if kind != Kind.CHUNK_END:  # remembered, so that the policy learns if it was wrong
            self._policy.passed_over(attempt, self._record(attempt, key, depth, kind))

    def _record(self, attempt: Attempt, key: Key, depth: int, kind: Kind) -> Record:
        if attempt.chain is None:
            attempt.chain = self._history.chain(key)
        self._history.note(attempt.chain, key, depth)
        record = self._history.record(attempt.chain, key, depth, kind)
        if record.turn < attempt.turn:
            record.turn = attempt.turn
        return record

    def _reach(self, attempt: Attempt, node: Node) -> None:
        for listener in self.on_reach:
            listener(attempt, node)
        attempt.point = node


def _note_loss(point: Node, short: int | None) -> None:
    if point.record is not None:
        point.record.lost_to = short
