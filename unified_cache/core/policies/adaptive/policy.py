"""Keeps the resume points that are expected to save the most for the slots that they take.

A point's rank is its worth, times the tokens that it saves, over its slots in the pool that is
short. *Worth* is the uses that are expected for each admission that the point stays cached. The
tokens count from the previous point on the path, which inherits the worth if this one is evicted.

Say states are short. A has a worth of 0.02 and saves 1,000 tokens, B has 0.01 and 8,000, and C has
0.05 and 200. Their ranks are 20, 80 and 10, so C goes first, however new it is.

Time is counted in admissions, never in seconds, so that every rank decides alike. The history is
separate for each tenant, but what is learned is shared, and a flush resets it.
"""

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.placement import AdaptivePlacement
from unified_cache.core.policies.adaptive.referee import Referee
from unified_cache.core.policies.adaptive.watches import RECENT, Valuation, Watch, Watches, watch_of
from unified_cache.core.policies.base import Policy, last_use
from unified_cache.core.tree.node import Kind, Node, Record, previous_point
from unified_cache.core.tree.slots import FULL
from unified_cache.core.tree.tier import Tier


class Adaptive(Policy):
    """A point's worth is that of its watch, as of when the watch last changed stage."""

    keeps_to_stock = False
    placement: AdaptivePlacement

    def __init__(self) -> None:
        self.worths: dict[Node, float] = {}
        self.valuations: dict[Tier, Valuation] = {}
        self._node_watches: dict[Node, Watch] = {}
        self._watches = Watches()
        self._groups = Groups()

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        tiers = [device] if host is None else [device, host]
        self.valuations = {tier: Valuation(tier, self.worths, self._node_watches) for tier in tiers}
        self._device, self._on_device = device, self.valuations[device]
        self._anywhere = device.shape.resumes_anywhere
        self._referee = Referee(tiers, host_is_exclusive)
        self.placement = AdaptivePlacement(device, self._watches, self._groups, self._referee)
        self._footprint = self.placement.footprint

    def rank(self, pool: int, node: Node) -> tuple[float, int]:
        worth = self.worths.get(node, 0.0)
        if pool == FULL:  # KV saves as many tokens as it takes slots
            return min(worth, RECENT), node.accessed
        if worth >= RECENT:
            return worth, node.used
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        return worth * self._footprint.saved_per_slot(pool, saved), node.used

    def rank_in_shared_memory(self, pool: int, node: Node) -> tuple[float, int]:
        """Tokens that the point is expected to save, per byte that dropping it would free."""
        if (worth := self.worths.get(node, 0.0)) >= RECENT:
            return worth, 0
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        freed = self._footprint.snapshot(saved)
        if pool == FULL:
            freed += self._footprint.tail(node)
        return worth * saved / freed, last_use(pool, node)

    # What happens

    def admitted(self, attempt: Attempt, node: Node) -> None:
        watches, origin, record = self._watches, attempt.origin, node.record
        if origin is None and record is not None and len(node.children) == 1:
            # A hit just short of a point, as for the same prompt again, is a use of that point.
            (below,) = node.children.values()
            is_an_end = below.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)
            if watch_of(record) is None and is_an_end and not self._anywhere:
                record.policy_data = watch_of(below.record)
        aged = watches.tick()
        self._groups.learn(watches.now, attempt)
        aged += watches.move_frontier(self._referee.admitted(watches.now, attempt, record))
        self._refresh(aged)

        # A point is used too if it stands in for a position that was passed over in its favour.
        stands_in = origin is None or watch_of(origin) is None or origin.kind == Kind.CHUNK_END
        if origin is not None:
            self._renew(attempt, origin, self._groups.of(origin, attempt), used=True)
        if record is not None:
            if record is not origin:
                self._renew(attempt, record, self._groups.of(record, attempt), stands_in)
            self._assign(node, record)
        if attempt.resumes_output and not self._referee.is_behind:
            self._pass_over(previous_point(node))

    def _pass_over(self, point: Node) -> None:
        """A prompt's end is seen not to pay once its conversation has gone on from the output's.
        So it goes by its worth, even where the order is LRU's.
        """
        watch = self._node_watches.get(point)
        if watch is not None and watch.is_recent and watch.born and point.kind == Kind.PROMPT_END:
            watch.is_recent = bool(point.record and point.record.reuses)
            self._refresh([watch])

    def checkpointed(self, attempt: Attempt, node: Node) -> None:
        record = node.record
        assert record is not None
        if node.kind == Kind.CHUNK_END and self._anywhere:
            return  # it cannot go before the next chunk has, and then inherits that one's worth
        if node.kind == Kind.PROMPT_END and not record.reuses and attempt.admitted:
            # The next turn waits for this one to end, so the point does not age until then.
            self._start_prompt_end(attempt)  # that of its margin, if it has one
            attempt.prompt_end = record
            lone = self._groups.turn_end(attempt, groups.LONE_PROMPT_END)
            followed = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
            watch = followed if followed.worth() > lone.worth() else lone
            watch.is_recent = self._watches.frontier < self._watches.now
            self._renew(attempt, record, watch, start=False)
        elif record is not attempt.origin:
            self._renew(attempt, record, self._groups.of(record, attempt))
        self._referee.checkpointed(attempt, record)
        self._assign(node, record)

    def passed_over(self, attempt: Attempt, record: Record) -> None:
        if (watch := watch_of(record)) is None or not watch.points:
            watch = self._groups.of(record, attempt)
            watch.is_forgone = True
            self._renew(attempt, record, watch)
            self._referee.checkpointed(attempt, record)

    def ended(self, attempt: Attempt) -> None:
        self._start_prompt_end(attempt)
        point = attempt.point
        if point is not None and point.record and point.resumable and point not in self.worths:
            self._renew(attempt, point.record, self._groups.of(point.record, attempt))
            self._assign(point, point.record)  # the prefill was cut short there
        if attempt.is_cut_short:
            self.placement.cut_short()
        self._referee.ended(attempt)

    def _start_prompt_end(self, attempt: Attempt) -> None:
        """Let the point at the prompt's end begin to age, now that a next turn can come."""
        watch = watch_of(attempt.prompt_end)
        if watch is not None and watch.open and not watch.born:
            role = groups.FOLLOWED_PROMPT_END if attempt.output > 0 else groups.LONE_PROMPT_END
            watch.group = self._groups.turn_end_group(attempt, role)
            self._watches.start(watch)
            self._refresh([watch])

    def dropping(self, tier: Tier, point: Node, short: int | None) -> None:
        if short is not None:
            self._referee.capacity.evicting(tier, short)
            if tier.shape.slot_bytes:
                self.placement.evicted(FULL, self.rank_in_shared_memory(short, point)[0])
            elif short != FULL and tier is self._device:
                self.placement.evicted(short, self.rank(short, point)[0])
        self.valuations[tier].dropping(point)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        inherited = map(self._node_watches.get, (original, copy))
        self.valuations[tier].copied(copy, [watch_of(original.record), *inherited])

    def retiring(self, node: Node) -> None:
        self._node_watches.pop(node, None)

    def _refresh(self, watches: list[Watch]) -> None:
        for valuation in self.valuations.values():
            valuation.refresh(watches)

    def _assign(self, point: Node, record: Record) -> None:
        watch = watch_of(record)
        assert watch is not None
        self._on_device.assign(point, watch)

    def _renew(
        self, attempt: Attempt, record: Record, watch: Watch, used: bool = False, start: bool = True
    ) -> None:
        """End the record's wait, `used` or not, and give it a new watch."""
        if (before := watch_of(record)) is not None:
            before.close(used)
            if not before.born:  # it may still value a node
                self._watches.start(before)
        record.policy_data, watch.mark = watch, attempt.mark
        if record.kind == Kind.CHUNK_END and not record.reuses:
            # One long prompt has enough chunks' ends to push every conversation out, so an
            # unused one goes by its worth even where the order is LRU's.
            watch.yields = not (self._anywhere or self._referee.is_behind)
        if start:
            self._watches.start(watch)
