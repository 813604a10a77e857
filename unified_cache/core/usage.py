"""Turns what requests do into the clocks and counts that policies go by."""

from collections import OrderedDict

from unified_cache.core.history import History, Record
from unified_cache.core.key import Key
from unified_cache.core.node import Kind, Node
from unified_cache.core.policies.base import Policy
from unified_cache.core.tier import Tier
from unified_cache.core.visit import Visit

# Nothing tells us when a request leaves the queue unserved, so a wish lapses unless renewed.
_WISH_LASTS_ADMISSIONS = 256
_MOST_WISHES = 1024
_WISH_SHIELD = 1


class Usage:
    def __init__(self, tier: Tier, history: History, policy: Policy) -> None:
        self.tier = tier
        self.history = history
        self.policy = policy
        self.clock = 0
        self.declined = 0
        """Checkpoints that the policy did not want."""
        self._admissions = 0
        self._wishes: OrderedDict[Node, int] = OrderedDict()
        policy.attach(tier)
        tier.on_drop += [self.note_loss, policy.dropping]

    def wish(self, node: Node) -> None:
        """Protect the point that a queued request would resume from. No clock moves."""
        if not node.end:
            return
        if node not in self._wishes:
            node.shield += _WISH_SHIELD
        self._wishes[node] = self._admissions
        self._wishes.move_to_end(node)
        if len(self._wishes) > _MOST_WISHES:
            self._lapse(next(iter(self._wishes)))

    def survey(self, visit: Visit, key: Key, node: Node, hit: int, kv_depth: int) -> None:
        """Look up a prompt that passes `node` in the history, and leave no trace there."""
        history, block = self.history, self.history.block
        if visit.chain is None or visit.chain.first * block > node.end:
            while node.end and node.record is None:
                node = node.parent
            visit.chain = history.chain(key, node.record)
        seen, origin = history.recall(visit.chain, key)
        seen = max(min(seen, key.length), kv_depth, hit)
        if origin is not None and origin.depth < hit:
            origin = None
        visit.length, visit.hit, visit.kv_depth, visit.origin = key.length, hit, kv_depth, origin
        visit.seen = max(seen, origin.depth) if origin else seen
        # More followers than that make it a shared prefix, not a conversation's last turn.
        visit.turn = origin.turn + 1 if origin is not None and origin.reuses < 2 else 0
        # A conversation's next turn also leaves the known path, but nobody will follow it there.
        next_turn = (
            origin is not None
            and origin.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)
            and not origin.reuses
            and seen - origin.depth < 2 * block
        )
        visit.fork = kv_depth if next_turn else visit.seen

    def admit(self, visit: Visit, key: Key, node: Node) -> None:
        """The request really resumes from `node`."""
        self.clock += 1
        self._admissions += 1
        visit.admitted = True
        assert visit.chain is not None, "survey comes first"
        self.history.note(visit.chain, key, 0)
        if visit.passed_fork:
            self._decline(visit, key, visit.passed_fork, Kind.FORK)
        if node.end:
            node.accessed = node.used = self.clock
            known = node.record
            node.record = self.history.record(visit.chain, key, node.end, node.kind, known)
            if visit.origin is None and node.record is known:
                visit.origin = known  # the point has outlasted the history
            node.record.reuses += 1
            node.restores += 1
        if visit.origin is not None and visit.origin is not node.record:
            visit.origin.reuses += 1
        self._count_hit(visit, node)
        self.policy.admitted(visit, node)

        if node in self._wishes:
            self._lapse(node)
        while self._wishes:
            oldest = next(iter(self._wishes))
            if self._admissions - self._wishes[oldest] < _WISH_LASTS_ADMISSIONS:
                break
            self._lapse(oldest)

    def stamp(self, visit: Visit, key: Key, node: Node, kind: Kind) -> None:
        """The request has stored its prefix down to `node`. Call before marking it."""
        self.touch(node)
        node.record = self._record(visit, key, node.end, kind)
        node.record.lost_to = None
        if not node.resumable:
            node.used, node.kind, node.restores = self.clock, kind, 0
            self.policy.stored(visit, node)
        self._count_hit(visit, node)

    def wants(self, visit: Visit, key: Key, anchor: Node, depth: int, kind: Kind) -> bool:
        """Ask the policy about a checkpoint. The request's last one is `anchor`."""
        if kind == Kind.CHUNK_END:
            wanted = self.policy.wants_chunk_end(visit, anchor, depth)
        elif kind == Kind.OUTPUT_END:
            visit.output = max(depth - visit.length, 1)
            wanted = self.policy.wants_output_end(visit)
        else:
            return True
        if not wanted:
            self._decline(visit, key, depth, kind)
        return wanted

    def _decline(self, visit: Visit, key: Key, depth: int, kind: Kind) -> None:
        self.declined += 1
        if kind != Kind.CHUNK_END:  # remembered, so that the policy learns if it was wrong
            self.policy.passed_over(visit, self._record(visit, key, depth, kind))

    def _record(self, visit: Visit, key: Key, depth: int, kind: Kind) -> Record:
        if visit.chain is None:
            visit.chain = self.history.chain(key)
        self.history.note(visit.chain, key, depth)
        record = self.history.record(visit.chain, key, depth, kind)
        if record.turn < visit.turn:
            record.turn = visit.turn
        return record

    def touch(self, node: Node) -> None:
        """The KV down to `node` is in use."""
        self.clock += 1
        node.accessed = self.clock

    @staticmethod
    def _count_hit(visit: Visit, node: Node) -> None:
        if visit.counted_at is not None:
            visit.counted_at.hits -= 1
        node.hits += 1
        node.priority = max(node.priority, visit.priority) if node.resumable else visit.priority
        visit.counted_at = node

    def _lapse(self, node: Node) -> None:
        del self._wishes[node]
        node.shield -= _WISH_SHIELD
        self.tier.reorder(node)

    @staticmethod
    def note_loss(node: Node, short: int | None) -> None:
        if node.record is not None:
            node.record.lost_to = short
