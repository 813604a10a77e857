"""Evicts what requests of low priority have used before what those of high priority have.

Strictly so, a cache that is full of important prefixes which nobody asks for again would never hit
for anyone else. Hence two limits: what has just been used ranks with the highest priority, and a
priority is only a lease (`leases.py`), at whose end the node falls to the lowest.
"""

from collections import Counter, OrderedDict
from itertools import islice
from math import inf

from unified_cache.core.eviction.leases import Leases
from unified_cache.core.eviction.queue import Protection
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.node import Kind, Node, is_unanswered_reply, own_path, previous_point
from unified_cache.core.tree.tier import Tier, TierObserver

# A node ranks with the highest priority until its tier has taken in this part of what it holds.
GRACE_TURNOVERS = 1 / 8
# A priority counts as the lowest for this many admissions after its last request, or up to twice.
_RECENT_ADMISSIONS = 256
# A fork, the two ends of a margin, and the output's end.
_NODES_OF_A_TURN = 4


class Priorities:
    """Does nothing until some request's priority differs from that of the server's first."""

    def __init__(self, tiers: list[Tier], usage: Usage, lowest_first: bool) -> None:
        self.highest: float = 0
        """The highest priority of any node, or of the latest request."""
        self.lowest = 0
        """The lowest priority of any recent request."""
        self.tiers: dict[Tier, _TierPriorities] = {}
        self._tiers = tiers
        self._usage = usage
        self._sign = -1 if lowest_first else 1
        self._first: int | None = None
        self._admissions = self._next_lowest = 0

    def admitting(self, attempt: Attempt) -> None:
        """Call before `Usage.admit`."""
        if self._first is None:
            self._first = attempt.priority
        if not self.tiers:
            if attempt.priority == self._first or not self._tiers:
                return
            self.tiers = {tier: _TierPriorities(tier, self) for tier in self._tiers}
            self._usage.on_reach.append(self._reached)
        priority = self._priority_of(attempt)
        if not any(self.highest in tier.nodes for tier in self.tiers.values()):
            self.highest = max(max(tier.nodes, default=-inf) for tier in self.tiers.values())
        self.highest = max(self.highest, priority)
        self._admissions += 1
        if not self._admissions % _RECENT_ADMISSIONS:
            self.lowest, self._next_lowest = self._next_lowest, priority
        self.lowest = min(self.lowest, priority)
        self._next_lowest = min(self._next_lowest, priority)

    def admitted(self, attempt: Attempt) -> None:
        """Call after `Usage.admit`, which finds out what the request has lost to eviction."""
        if self.tiers and (priority := self._priority_of(attempt)) < self.highest:
            for tier in self.tiers.values():
                tier.charge(attempt, priority)

    def of(self, node: Node) -> float:
        """The highest priority that has used a node of any tier, unless that has lapsed."""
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
        is_proven = attempt.turn > 0 or (node.record is not None and node.record.reuses > 0)
        is_passed = is_new and node.kind == Kind.CHUNK_END
        device.use(node, self.lowest if is_passed else priority, is_proven)
        if is_new and node.kind == Kind.PROMPT_END and priority > self.lowest:
            while node.end > attempt.hit:
                node = previous_point(node)
            for turn in islice(own_path(node, attempt.hit), _NODES_OF_A_TURN):
                for point in turn, *filter(is_unanswered_reply, turn.children.values()):
                    if self.lowest < device.priorities[point] <= priority:
                        device.demote(point)


class _TierPriorities(TierObserver):
    def __init__(self, tier: Tier, all_tiers: Priorities) -> None:
        self.priorities: dict[Node, float] = {}
        self.nodes: Counter[float] = Counter()
        """How many nodes have each priority."""
        self.tokens: Counter[float] = Counter()
        """How many tokens those nodes have."""
        self.leases: Leases[Node] = Leases()
        self._tier = tier
        self._all_tiers = all_tiers
        self._turnovers = 0.0
        # Oldest first, each with the time of its last use.
        self._in_grace: OrderedDict[Node, float] = OrderedDict()
        for node in tier.tree.nodes():
            self._assign(node, 0)
            self.leases.renew(node, False)
        tier.observe(self)

    def use(self, node: Node, priority: float, is_proven: bool) -> None:
        self._assign(node, max(self.priorities.get(node, -inf), priority))
        self.leases.renew(node, is_proven)
        self._in_grace[node] = self._turnovers
        self._in_grace.move_to_end(node)
        self._tier.protections.put(node, Protection.PRIORITY, self._all_tiers.highest)

    def demote(self, node: Node) -> None:
        self._assign(node, self._all_tiers.lowest)
        if node not in self._in_grace:
            self._settle(node)

    def charge(self, attempt: Attempt, priority: int) -> None:
        """All other priorities count as privileged over the request's, which spares a search."""
        tree = self._tier.tree
        tokens, nodes = tree.size - self.tokens[priority], tree.count - self.nodes[priority]
        for node in self.leases.charge(attempt, tree, tokens, nodes):
            self.leases.renew(node, False)  # a still lower priority may turn up
            if self.priorities[node] > self._all_tiers.lowest:
                self.demote(node)

    def appended(self, leaf: Node) -> None:
        self.use(leaf, -inf, False)
        # A leaf counts for its share of the tokens or of the nodes, whichever is larger.
        tree = self._tier.tree
        self._turnovers += max((leaf.end - leaf.start) / tree.size, 1 / tree.count)
        # The newest node has yet to be used, however large it is.
        while len(self._in_grace) > 1:
            if self._turnovers - next(iter(self._in_grace.values())) <= GRACE_TURNOVERS:
                break
            self._settle(self._in_grace.popitem(last=False)[0])

    def split(self, upper: Node, lower: Node) -> None:
        self.tokens[self.priorities[lower]] -= upper.end - upper.start
        self.use(upper, self.priorities[lower], self.leases.is_proven(lower))

    def merging(self, upper: Node, lower: Node) -> None:
        self.tokens[self.priorities[lower]] += upper.end - upper.start

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        is_proven = any(t.leases.is_proven(original) for t in self._all_tiers.tiers.values())
        self._forget(copy)
        self.use(copy, self._all_tiers.of(original), is_proven)

    def retiring(self, node: Node) -> None:
        self._forget(node)
        self.leases.end(node)
        self._in_grace.pop(node, None)
        self._tier.protections.put(node, Protection.PRIORITY, 0)

    def _assign(self, node: Node, priority: float) -> None:
        self._forget(node)
        self.priorities[node] = priority
        self.nodes[priority] += 1
        self.tokens[priority] += node.end - node.start

    def _forget(self, node: Node) -> None:
        if (priority := self.priorities.pop(node, None)) is not None:
            self.nodes[priority] -= 1
            self.tokens[priority] -= node.end - node.start
            if not self.nodes[priority]:
                del self.nodes[priority], self.tokens[priority]

    def _settle(self, node: Node) -> None:
        self._tier.protections.put(node, Protection.PRIORITY, self.priorities[node])
        self._tier.reorder(node)
