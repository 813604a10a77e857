"""Follows requests through the cache for the sake of their hints. Before the first hint, it has
built nothing and is told nothing.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from unified_cache.adapter.hints.actions import Hint, read_hint
from unified_cache.adapter.hints.clock import SharedClock
from unified_cache.adapter.host.tier import HostTier
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import HintEnvelope, Req
from unified_cache.adapter.tenancy import Tenancy
from unified_cache.core.attempt import Attempt
from unified_cache.core.hints.held import Hold
from unified_cache.core.hints.releases import Releases
from unified_cache.core.hints.retention import LONGEST_REPLY, Retention
from unified_cache.core.key import Key
from unified_cache.core.node import Node, previous_point
from unified_cache.core.record import Kind
from unified_cache.core.tier import Tier
from unified_cache.core.usage import Usage


@dataclass(slots=True)
class _Running:
    hold: Hold | None
    """None for a release."""
    answers: Hold | None
    """That of its conversation's last turn."""


@dataclass(eq=False)
class Hints:
    _device: Tier
    _host: HostTier | None
    _pools: Pools
    _usage: Usage
    _tenancy: Tenancy
    _clock: SharedClock
    _outcomes: Counter[str]

    def __post_init__(self) -> None:
        self.retention: Retention | None = None
        self._running: dict[int, _Running] = {}
        # Holds whose requests have ended, each with this rank's time of that.
        self._starting: dict[Hold, int] = {}

    def read(self, envelope: HintEnvelope) -> Hint | None:
        return read_hint(envelope, self._tenancy, self._outcomes)

    def admitted(self, hint: Hint | None, attempt: Attempt, key: Key, point: Node) -> None:
        """Call for every request once there is a `retention`, as with `stored` and `ended`."""
        retention = self._retention
        if hint is not None or retention.needs_time():
            self._read_clock()
        answers = retention.resumed(point, key)
        retention.charge(attempt)
        if hint is None:
            return
        hold = None
        if hint.lifetime:
            hold = retention.open(self._pools.tenant(key.namespace), hint.lifetime)
        else:
            self._releases.expect(attempt)
        self._running[attempt.mark] = _Running(hold, answers)

    def stored(self, attempt: Attempt, point: Node) -> None:
        """The next turn may need the prompt's end, which nothing locks while the request runs."""
        running = self._running.get(attempt.mark)
        stands_in = point.kind == Kind.FORK and attempt.passed_end
        if running is not None and (stands_in or point.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)):
            self._keep(running, point)

    def ended(self, hint: Hint | None, attempt: Attempt | None, req: Req, is_over: bool) -> None:
        """A request that is not over goes back to the queue, and brings its hint again."""
        outcome = self._follow(attempt, req, is_over) if attempt and attempt.admitted else "refused"
        if hint is not None and is_over:
            self._outcomes[outcome] += 1

    def _follow(self, attempt: Attempt, req: Req, is_over: bool) -> str:
        """Do what the request's hint asks, if it has one. Return the outcome."""
        running = self._running.pop(attempt.mark, None)
        if running is not None and running.hold is None and is_over:
            if running.answers is not None:
                self._retention.end(running.answers)
            return "released" if self._releases.ended(attempt, releases=True) else "refused"
        self._releases.ended(attempt, releases=False)
        if running is None or running.hold is None:
            return "refused"
        if not is_over:
            self._retention.end(running.hold)
            return "refused"
        return "retained" if self._grant(running, running.hold, attempt, req) else "refused"

    def _grant(self, running: _Running, hold: Hold, attempt: Attempt, req: Req) -> bool:
        prompt, point = len(req.origin_input_ids) - self._pools.bigram, attempt.point
        if point is not None and point.end and point.resumable:
            self._keep(running, point)
            while point.end > prompt:
                point = previous_point(point)
            # A short turn makes no point of its own. Others keep a fork that they share in use.
            is_shared = point.kind == Kind.FORK and point.record and point.record.reuses > 1
            if point.end and not is_shared:
                self._keep(running, point)
        self._starting[hold] = self._clock.local()
        reply = array("q", req.output_ids[:LONGEST_REPLY]).tobytes()
        return self._retention.grant(hold, prompt, reply, attempt.turn > 0)

    def _keep(self, running: _Running, point: Node) -> None:
        if running.hold is not None:
            retention = self._retention
            if running.answers is not None:  # only now, or another could have taken its share
                retention.end(running.answers)
            retention.keep(running.hold, point, self._host.keep(point) if self._host else None)

    def _read_clock(self) -> None:
        now, starts = self._clock.agree(list(self._starting.values()))
        for hold, start in zip(self._starting, starts, strict=True):
            self._retention.start_lifetime(hold, start)
        self._starting.clear()
        self._retention.advance(now)

    @cached_property
    def _retention(self) -> Retention:
        limits = {self._device: self._limits(self._pools.capacity())}
        if (host := self._host) is not None:
            sizes = host.transfers.host_capacity
            limits[host.tier] = self._limits(sizes.get(p, 0) for p in range(host.tier.shape.pools))
        self.retention = Retention(limits, self._pools.tenant, self._outcomes)
        return self.retention

    @cached_property
    def _releases(self) -> Releases:
        tiers = [self._device] if self._host is None else [self._device, self._host.tier]
        return Releases(tiers, self._usage, self._retention.is_held)

    def _limits(self, capacity: Iterable[int]) -> list[float]:
        return [size * self._tenancy.retained_share for size in capacity]
