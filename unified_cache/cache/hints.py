"""The `retain` and `release` actions of SGLang's `kv_hints`, from the envelope to the tree."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from unified_cache.core.eviction.release_hint import Releases
from unified_cache.core.eviction.retain_hint import LONGEST_REPLY, Hold, Retention
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node, previous_point
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools
from unified_cache.engine.ranks import SharedClock
from unified_cache.engine.request import Hint, HintAction, HintEnvelope, Req
from unified_cache.host.tier import HostTier
from unified_cache.settings import RETAIN_SHARE_VARIABLE, Tenancy

logger = logging.getLogger(__name__)

RETAIN, RELEASE = "unified-cache.retain", "unified-cache.release"
_VERSIONS = "1.0", "1"


def read_hint(envelope: HintEnvelope, tenancy: Tenancy, outcomes: Counter[str]) -> Hint | None:
    """A request has one hint at most. Every other action is counted in `outcomes`."""
    hint = None
    for action in envelope.actions:
        if action.action_type not in (RETAIN, RELEASE) or action.action_version not in _VERSIONS:
            outcomes["unknown"] += 1  # it may be meant for another component
        elif hint is not None:
            _ignore(outcomes, "malformed", "a request has more than one retain or release")
        elif action.action_type == RELEASE:
            hint = Hint(0)
        elif (seconds := _ttl_of(action)) is None:
            _ignore(outcomes, "malformed", f"{RETAIN} needs ttl_seconds, a number above 0")
        elif not tenancy.retained_share:
            _ignore(outcomes, "disabled", f"{RETAIN} needs {RETAIN_SHARE_VARIABLE} on the server")
        else:
            hint = Hint(ceil(1000 * min(seconds, tenancy.longest_retention)))
    return hint


def _ttl_of(action: HintAction) -> float | None:
    ttl = action.payload.get("ttl_seconds")
    return ttl if isinstance(ttl, int | float) and not isinstance(ttl, bool) and ttl > 0 else None


def _ignore(outcomes: Counter[str], outcome: str, fault: str) -> None:
    outcomes[outcome] += 1
    if (count := outcomes[outcome]).bit_count() == 1:  # ever more seldom
        logger.warning("unified-cache: a hint was ignored (%d so far): %s.", count, fault)


# Follows requests through the cache for the sake of their hints. Before the first hint, it has
# built nothing and is told nothing.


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
