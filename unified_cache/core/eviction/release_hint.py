"""The `release` hint: puts a finished conversation first in line for eviction.

It marks the conversation's path from its end upwards, as far as no other conversation uses it. So
of a system prompt and three turns, the turns are marked and the prompt is not. Nothing is freed, so
a client that comes back after all loses its hit only if the room was needed.
"""

from collections.abc import Callable, Container

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.node import Node, Record, is_unanswered_reply, key_of, own_path
from unified_cache.core.tree.tier import Tier, TierObserver


class ReleaseHints:
    def __init__(
        self, tiers: list[Tier], usage: Usage, is_retained: Callable[[Node], bool]
    ) -> None:
        self._tiers = [_ReleasedPoints(tier, tiers) for tier in tiers]
        self._is_retained = is_retained
        # The points that only one running request has reached, and its mark.
        self._makers: dict[Record, int] = {}
        self._made: dict[int, list[Record]] = {}
        usage.on_reach.append(self._reached)

    def expect(self, attempt: Attempt) -> None:
        """The request has been admitted, and will release its conversation."""
        self._made[attempt.mark] = []

    def ended(self, attempt: Attempt, releases: bool) -> bool:
        """Any request has. Return whether it has released anything."""
        own = [r for r in self._made.pop(attempt.mark, ()) if self._makers.get(r) == attempt.mark]
        for record in own:
            self._makers.pop(record, None)
        point = attempt.point
        if point is None or not point.tokens:
            return False
        device, *others = self._tiers
        if not releases:
            device.keep(point)
            return False
        released = self._release(device, point, attempt, own)
        for other in others:
            tree = other.tier.tree
            node, depth = tree.descend(tree.root, key_of(point), point.end)
            self._release(other, node if node.end == depth else node.parent, attempt, own)
        return released

    def _reached(self, attempt: Attempt, node: Node) -> None:
        self._tiers[0].keep(node)
        if node.record is None:
            return
        if attempt.mark in self._made and not node.resumable:
            self._makers[node.record] = attempt.mark
            self._made[attempt.mark].append(node.record)
        elif self._makers.get(node.record) != attempt.mark:
            self._makers.pop(node.record, None)

    def _release(
        self, releases: "_ReleasedPoints", node: Node, attempt: Attempt, own: Container[Record]
    ) -> bool:
        """Go up from a node for as long as the path is one conversation's."""
        # The history may know of others whose branches have been evicted.
        released, shared = False, attempt.fork if attempt.fork > attempt.kv_depth else 0
        for above in own_path(node, attempt.hit, own):
            if above.start < shared or self._is_retained(above) or releases.leads_elsewhere(above):
                break
            releases.put(above, released := True)
        return released


class _ReleasedPoints(TierObserver):
    def __init__(self, tier: Tier, tiers: list[Tier]) -> None:
        self.tier = tier
        self._tiers = tiers
        tier.observe(self)

    def put(self, node: Node, is_released: bool) -> None:
        self.tier.protections.put(node, Protection.RELEASED, -is_released)
        if is_released:
            self.tier.reorder(node)

    def keep(self, node: Node) -> None:
        """The path to a node is in use after all."""
        self.put(node, False)
        while node.end and is_released(self.tier, node := node.parent):
            self.put(node, False)

    def leads_elsewhere(self, node: Node) -> bool:
        """A reply that its client did not send back is no other conversation."""
        return not all(
            is_released(self.tier, child) or is_unanswered_reply(child)
            for child in node.children.values()
        )

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        self.put(copy, any(is_released(other, original) for other in self._tiers))

    def retiring(self, node: Node) -> None:
        self.put(node, False)


def is_released(tier: Tier, node: Node) -> bool:
    return tier.protections.amount(node, Protection.RELEASED) < 0
