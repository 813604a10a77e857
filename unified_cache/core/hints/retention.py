"""Holds, from the request that asks for one to the end of its lifetime, across the tiers."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count

from unified_cache.core.attempt import Attempt
from unified_cache.core.hints.held import Held, Hold
from unified_cache.core.holdings import TenantOf
from unified_cache.core.key import TOKEN_BYTES, Key
from unified_cache.core.leases import Leases
from unified_cache.core.node import Node, previous_point
from unified_cache.core.record import Kind
from unified_cache.core.tier import Tier, TierObserver

# A shorter reply could be guessed.
_SHORTEST_REPLY, LONGEST_REPLY = 3, 8
# A chat template may rewrite about this much of the last turn's prompt.
_REWRITTEN_TOKENS = 32


class Retention(TierObserver):
    """It reads no clock. `outcomes` gets a count of the holds that end early, unused."""

    def __init__(
        self, limits: Mapping[Tier, Sequence[float]], tenant_of: TenantOf, outcomes: Counter[str]
    ) -> None:
        """The device comes first. Build it after the host tier, which saves what that drops."""
        self.held = {tier: Held(tier, limit, tenant_of) for tier, limit in limits.items()}
        self.now = 0
        self._has_evicted = False
        self._device = next(iter(limits))
        self._outcomes = outcomes
        self._numbers = count()
        self._by_end: list[tuple[int, int, Hold]] = []
        self._leases: Leases[Hold] = Leases()
        for tier in limits:
            tier.observe(self)
            tier.on_drop.append(partial(self._dropping, tier))

    def needs_time(self) -> bool:
        """Whether anything depends on which holds have ended since `now`."""
        return any(h.displaced or (h.points and self._has_evicted) for h in self.held.values())

    def is_held(self, node: Node) -> bool:
        return any(node in held.holds for held in self.held.values())

    def advance(self, now: int) -> None:
        self.now, self._has_evicted = now, False
        while self._by_end and self._by_end[0][0] <= now:
            self.end(self._by_end[0][-1])
        for held in self.held.values():
            held.refill()

    def open(self, tenant: str, lifetime: int) -> Hold:
        return Hold(next(self._numbers), tenant, lifetime, self.now + lifetime)

    def keep(self, hold: Hold, point: Node, twin: Node | None) -> None:
        """A point of the device, and its copy on the host if it has one."""
        for tier, node in zip(self.held, (point, twin), strict=False):
            if node is not None:
                self._add(hold, tier, node, self._device, point)

    def grant(self, hold: Hold, reply_at: int, reply: bytes, is_later_turn: bool) -> bool:
        """Its request has ended. Return whether anything is being kept for it."""
        if self._has_points(hold):
            self._leases.renew(hold, is_later_turn)
        if len(reply) >= _SHORTEST_REPLY * TOKEN_BYTES:
            hold.reply_at, hold.reply = reply_at, reply
        has_host = len(self.held) > 1
        hold.is_granted = (
            self._has_points(hold) if has_host else hold in self.held[self._device].protected
        )
        return hold.is_granted

    def start_lifetime(self, hold: Hold, start: int) -> None:
        if self._has_points(hold):
            hold.end = start + hold.lifetime
            insort(self._by_end, (hold.end, hold.number, hold))

    def resumed(self, point: Node, key: Key) -> Hold | None:
        """A request resumes there. Return the hold of the turn that it answers, if it can tell."""
        if not (holds := self._holds_at(point)):
            return None
        answered = next((hold for hold in holds if _has_reply(key, hold)), None)
        continued = answered or holds[-1]
        continued.continuations += 1
        self._leases.renew(continued, True)
        for held in self.held.values():
            held.continued(continued)
        return answered

    def charge(self, attempt: Attempt) -> None:
        """A request has been admitted. End the holds that have cost others too much, unused."""
        tier = max(self.held, key=lambda tier: tier.tree.size)  # a miss is one of the largest
        held = self.held[tier]
        for hold in self._leases.charge(attempt, tier.tree, held.tokens, len(held.protected)):
            self._outcomes["lapsed"] += hold.is_granted and not hold.continuations
            self.end(hold)

    def end(self, hold: Hold) -> None:
        self._leases.end(hold)
        for held in self.held.values():
            held.remove(hold)
        if hold.end is not None:
            del self._by_end[bisect_left(self._by_end, (hold.end, hold.number))]
            hold.end = None

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        for source, held in self.held.items():
            for hold in tuple(held.holds.get(original, ())):
                self._add(hold, tier, copy, source, original)

    def _holds_at(self, point: Node) -> Sequence[Hold]:
        """A turn also goes on from a fork within the last output, or just before that began."""
        holds, near = self.held[self._device].holds, [point]
        if point.kind == Kind.FORK and point not in holds:
            reach = point.end + _REWRITTEN_TOKENS + self._device.shape.page
            only_child = point.children.values() if len(point.children) == 1 else ()
            near = [*(child for child in only_child if child.end <= reach), previous_point(point)]
        return next((holds[node] for node in near if node in holds), ())

    def _add(self, hold: Hold, tier: Tier, point: Node, source: Tier, original: Node) -> None:
        """A copy has yet to claim its windows, so they are read from its original."""
        claimed = [window.claimed_from.get(original, point.end) for window in source.windows]
        starts = claimed or [point.end] * len(tier.windows)
        for displaced in self.held[tier].add(hold, point, starts):
            if not self._has_points(displaced):
                self.end(displaced)

    def _dropping(self, tier: Tier, point: Node, _: int | None) -> None:
        self._has_evicted = True
        held = self.held[tier]
        for hold in tuple(held.holds.get(point, ())):
            if held.take(hold, point) and not self._has_points(hold):
                self._outcomes["cut_short"] += hold.is_granted and not hold.continuations
                self.end(hold)

    def _has_points(self, hold: Hold) -> bool:
        return any(hold in held.points for held in self.held.values())


def _has_reply(key: Key, hold: Hold) -> bool:
    """The key lacks the prompt's last token, which may be the reply's."""
    end = min(hold.reply_at + len(hold.reply) // TOKEN_BYTES, key.length)
    is_long_enough = end - hold.reply_at >= _SHORTEST_REPLY - 1
    return is_long_enough and hold.reply.startswith(key.span(hold.reply_at, end))
