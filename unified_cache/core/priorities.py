"""Evicts what requests of low priority have used before what those of high priority have.

Strictly so, a cache that is full of important prefixes which nobody asks for again would never hit
for anyone else. Hence two limits, both in *turnovers*: the time in which a tier takes in as much as
it holds.
"""

from collections import OrderedDict
from itertools import islice
from math import inf

from unified_cache.core.attempt import Attempt
from unified_cache.core.node import Node, previous_point
from unified_cache.core.protection import Protection
from unified_cache.core.record import Kind
from unified_cache.core.tier import Tier, TierObserver
from unified_cache.core.turns import is_unanswered_reply, own_path
from unified_cache.core.usage import Usage

# For this long after its last use, a node ranks with the highest priority.
GRACE_TURNOVERS = 1 / 8
# After this long it ranks below every priority.
LAPSE_TURNOVERS = 64
# A fork, the two ends of a margin, and the output's end.
_NODES_OF_A_TURN = 4


class Priorities:
    """It leaves its tiers alone until a request's priority differs from that of the first."""

    def __init__(self, tiers: list[Tier], usage: Usage, lowest_first: bool) -> None:
        self.highest = self._lowest = 0
        self.tiers: dict[Tier, _TierPriorities] = {}
        self._tiers = tiers
        self._usage = usage
        self._sign = -1 if lowest_first else 1
        self._first: int | None = None

    def admitting(self, attempt: Attempt) -> None:
        """Call before `Usage.admit`."""
        if attempt.priority == self._first or not self._tiers:
            return
        if self._first is None:
            self._first = attempt.priority
            return
        if not self.tiers:
            self.tiers = {tier: _TierPriorities(tier, self) for tier in self._tiers}
            self._usage.on_reach.append(self._reached)
        priority = self._priority_of(attempt)
        self.highest, self._lowest = max(self.highest, priority), min(self._lowest, priority)

    def of(self, node: Node) -> float:
        """The highest priority that has used a node of any tier."""
        return max((t.priorities.get(node, -inf) for t in self.tiers.values()), default=0)

    def is_outranked(self, node: Node) -> bool:
        return self.of(node) < self.highest

    def _priority_of(self, attempt: Attempt) -> int:
        return self._sign * (attempt.priority - (self._first or 0))

    def _reached(self, attempt: Attempt, node: Node) -> None:
        """Only the points that a conversation may still resume from get its priority. Its other
        states and windows would crowd out those that less important requests need.
        """
        if not node.end:
            return
        device, priority = self.tiers[self._tiers[0]], self._priority_of(attempt)
        is_new = attempt.point is not None and not self._tiers[0].shape.resumes_anywhere
        device.use(node, self._lowest if is_new and node.kind == Kind.CHUNK_END else priority)
        if is_new and node.kind == Kind.PROMPT_END and priority > self._lowest:
            while node.end > attempt.hit:
                node = previous_point(node)
            for turn in islice(own_path(node, attempt.hit), _NODES_OF_A_TURN):
                for point in turn, *filter(is_unanswered_reply, turn.children.values()):
                    if self._lowest < device.priorities[point] <= priority:
                        device.demote(point, self._lowest)


class _TierPriorities(TierObserver):
    def __init__(self, tier: Tier, all_tiers: Priorities) -> None:
        self.priorities: dict[Node, float] = dict.fromkeys(tier.tree.nodes(), 0)
        self._tier = tier
        self._all_tiers = all_tiers
        self._turnovers = 0.0
        # Oldest first, each with the time of its last use.
        self._in_grace: OrderedDict[Node, float] = OrderedDict()
        self._settled: OrderedDict[Node, float] = OrderedDict.fromkeys(self.priorities, 0.0)
        tier.observe(self)

    def use(self, node: Node, priority: float) -> None:
        self.priorities[node] = max(self.priorities.get(node, -inf), priority)
        self._settled.pop(node, None)
        self._in_grace[node] = self._turnovers
        self._in_grace.move_to_end(node)
        self._tier.protections.put(node, Protection.PRIORITY, self._all_tiers.highest)

    def demote(self, node: Node, priority: float) -> None:
        self.priorities[node] = priority
        if node not in self._in_grace:
            self._lower(node, priority)

    def appended(self, leaf: Node) -> None:
        self.use(leaf, -inf)
        # Whichever pool it fills faster: tokens, or one state or window for each node.
        length = leaf.end - leaf.start
        self._turnovers += max(length / self._tier.tree.size, 1 / len(self.priorities))
        # The newest node has yet to be used, however large it is.
        while len(self._in_grace) > 1 and self._is_over(self._in_grace, GRACE_TURNOVERS):
            node, used = self._in_grace.popitem(last=False)
            self._settled[node] = used
            self._lower(node, self.priorities[node])
        while self._settled and self._is_over(self._settled, LAPSE_TURNOVERS):
            node, _ = self._settled.popitem(last=False)
            self.priorities[node] = -inf
            self._lower(node, -inf)

    def split(self, upper: Node, lower: Node) -> None:
        self.use(upper, self.priorities[lower])

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self.priorities[copy] = -inf
        self.use(copy, self._all_tiers.of(original))

    def retiring(self, node: Node) -> None:
        del self.priorities[node]
        self._in_grace.pop(node, None)
        self._settled.pop(node, None)
        self._tier.protections.put(node, Protection.PRIORITY, 0)

    def _is_over(self, uses: OrderedDict[Node, float], turnovers: float) -> bool:
        return self._turnovers - next(iter(uses.values())) > turnovers

    def _lower(self, node: Node, priority: float) -> None:
        self._tier.protections.put(node, Protection.PRIORITY, priority)
        self._tier.reorder(node)
