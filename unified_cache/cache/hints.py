"""Our actions in SGLang's `kv_hints`: reading them, and following `retain` and `release`."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from unified_cache.cache.setup import Setup
from unified_cache.core.eviction.release_hint import ReleaseHints
from unified_cache.core.eviction.retain_hint import LONGEST_REPLY, Retain, Retention
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node, previous_point
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.request import Hint, HintAction, HintEnvelope, Req, RequestNotes, notes_of
from unified_cache.host.tier import HostTier
from unified_cache.names import CHECKPOINT, MOST_BREAKPOINTS, RELEASE, RETAIN
from unified_cache.settings import Variables

logger = logging.getLogger(__name__)

_VERSIONS = "1.0", "1"


def read_hints(
    envelope: HintEnvelope, variables: Variables, outcomes: Counter[str]
) -> tuple[Hint | None, tuple[int, ...]]:
    """One retain or release at most, and the breakpoints. All else is counted in `outcomes`."""
    hint, breakpoints = None, set[int]()
    for action in envelope.actions:
        is_ours = action.action_type in (RETAIN, RELEASE, CHECKPOINT)
        if not is_ours or action.action_version not in _VERSIONS:
            outcomes["unknown"] += 1  # it may be meant for another component
        elif action.action_type == CHECKPOINT:
            if not (positions := _positions_of(action)):
                _ignore(outcomes, "malformed", f"{CHECKPOINT} needs positions, a list of lengths")
            breakpoints.update(positions)
        elif hint is not None:
            _ignore(outcomes, "malformed", "a request has more than one retain or release")
        elif action.action_type == RELEASE:
            hint = Hint(0)
        elif (seconds := _ttl_of(action)) is None:
            _ignore(outcomes, "malformed", f"{RETAIN} needs ttl_seconds, a number above 0")
        elif not variables.retain_share:
            _ignore(
                outcomes, "disabled", f"{RETAIN} needs UNIFIED_CACHE_RETAIN_SHARE on the server"
            )
        else:
            hint = Hint(ceil(1000 * min(seconds, variables.retain_max_seconds)))
    outcomes["checkpoint"] += bool(breakpoints)
    taken = sorted(breakpoints)
    if len(taken) > MOST_BREAKPOINTS:
        _ignore(outcomes, "malformed", f"a request may ask for {MOST_BREAKPOINTS} checkpoints")
        del taken[1 : 1 - MOST_BREAKPOINTS]  # the first is the most shared, and the last are new
    return hint, tuple(taken)


def _positions_of(action: HintAction) -> list[int]:
    given = action.payload.get("positions")
    if isinstance(given, list) and all(type(each) is int and each > 0 for each in given):
        return given
    return []


def _ttl_of(action: HintAction) -> float | None:
    ttl = action.payload.get("ttl_seconds")
    return ttl if isinstance(ttl, int | float) and not isinstance(ttl, bool) and ttl > 0 else None


def _ignore(outcomes: Counter[str], outcome: str, fault: str) -> None:
    outcomes[outcome] += 1
    if (count := outcomes[outcome]).bit_count() == 1:  # the 1st, 2nd, 4th, 8th and so on
        logger.warning("unified-cache: a hint was ignored (%d so far): %s.", count, fault)


@dataclass(slots=True)
class _Running:
    retain: Retain | None
    """None for a release."""
    answers: Retain | None
    """The retain of its conversation's last turn, which this request makes needless."""


class Hints:
    """Follows requests for the sake of their hints. It builds nothing before the first hint."""

    def __init__(self, *, device: Tier, host: HostTier | None, usage: Usage, setup: Setup) -> None:
        self._device = device
        self._host = host
        self._usage = usage
        self._pools, self._capacity = setup.pools, setup.capacity
        self._variables = setup.variables
        self._clock = setup.clock
        self._outcomes = setup.monitor.counters.hints
        self.retention: Retention | None = None
        self._running: dict[int, _Running] = {}
        # Retains whose requests have ended, each with this rank's reading of the clock then.
        self._starting: dict[Retain, int] = {}

    def read(self, req: Req) -> RequestNotes:
        """Put the request's hints in its notes, unless that has been done."""
        notes = notes_of(req)
        if req.kv_hints is not None and not notes.has_read_hint:
            notes.has_read_hint = True
            notes.hint, positions = read_hints(req.kv_hints, self._variables, self._outcomes)
            prompt = len(req.origin_input_ids)
            notes.breakpoints = tuple(dict.fromkeys(min(each, prompt) for each in positions))
        return notes

    def admitted(self, hint: Hint | None, attempt: Attempt, key: Key, point: Node) -> None:
        """Once there is a `retention`, call this, `checkpointed` and `ended` for every request."""
        retention = self._retention
        if hint is not None or retention.needs_time():
            self._read_clock()
        answers = retention.resumed(point, key)
        retention.charge(attempt)
        if hint is None:
            return
        retain = None
        if hint.lifetime:
            retain = retention.open(self._pools.tenant(key.namespace), hint.lifetime)
        else:
            self._release_hints.expect(attempt)
        self._running[attempt.mark] = _Running(retain, answers)

    def checkpointed(self, attempt: Attempt, point: Node) -> None:
        """The next turn may need the prompt's end, which nothing locks while the request runs."""
        running = self._running.get(attempt.mark)
        stands_in = point.kind == Kind.FORK and attempt.skipped_end
        is_an_end = stands_in or point.kind in (Kind.PROMPT_END, Kind.OUTPUT_END)
        if running is not None and (is_an_end or attempt.is_breakpoint(point.end)):
            self._keep(running, point)

    def ended(self, hint: Hint | None, attempt: Attempt | None, req: Req, is_over: bool) -> None:
        """A request that is not over goes back to the queue, and brings its hint again."""
        outcome = self._follow(attempt, req, is_over) if attempt and attempt.admitted else "refused"
        if hint is not None and is_over:
            self._outcomes[outcome] += 1

    def dropping(self, tier: Tier, point: Node, _: int | None) -> None:
        if self.retention is not None:
            self.retention.dropping(tier, point)

    def _follow(self, attempt: Attempt, req: Req, is_over: bool) -> str:
        """Do what the request's hint asks, if it has one. Return the outcome."""
        running = self._running.pop(attempt.mark, None)
        if running is not None and running.retain is None and is_over:
            if running.answers is not None:
                self._retention.end(running.answers)
            return "released" if self._release_hints.ended(attempt, releases=True) else "refused"
        self._release_hints.ended(attempt, releases=False)
        if running is None or running.retain is None:
            return "refused"
        if not is_over:
            self._retention.end(running.retain)
            return "refused"
        return "retained" if self._grant(running, running.retain, attempt, req) else "refused"

    def _grant(self, running: _Running, retain: Retain, attempt: Attempt, req: Req) -> bool:
        prompt, point = len(req.origin_input_ids) - self._pools.bigram, attempt.point
        if point is not None and point.end and point.resumable:
            self._keep(running, point)
            while point.end > prompt:
                point = previous_point(point)
            # A short turn makes no point of its own, so retain the one that it resumed from.
            # A fork that others share needs no retain: their use keeps it.
            is_shared = point.kind == Kind.FORK and point.record and point.record.reuses > 1
            if point.end and not is_shared:
                self._keep(running, point)
            # Breakpoints from earlier turns go on to this turn's retain.
            while attempt.breakpoints and point.end >= max(attempt.breakpoints[0].start, 1):
                if attempt.is_breakpoint(point.end):
                    self._keep(running, point)
                point = previous_point(point)
        self._starting[retain] = self._clock.local()
        reply = array("q", req.output_ids[:LONGEST_REPLY]).tobytes()
        return self._retention.grant(retain, prompt, reply, attempt.turn > 0)

    def _keep(self, running: _Running, point: Node) -> None:
        if running.retain is not None:
            retention = self._retention
            if running.answers is not None:  # not sooner, or another could take its room
                retention.end(running.answers)
            retention.keep(running.retain, point, self._host.keep(point) if self._host else None)

    def _read_clock(self) -> None:
        now, starts = self._clock.agree(list(self._starting.values()))
        for retain, start in zip(self._starting, starts, strict=True):
            self._retention.start_lifetime(retain, start)
        self._starting.clear()
        self._retention.advance(now)

    @cached_property
    def _retention(self) -> Retention:
        limits = {self._device: self._limits(self._capacity)}
        if (host := self._host) is not None:
            sizes = host.transfers.host_capacity
            limits[host.tier] = self._limits(sizes.get(p, 0) for p in range(host.tier.shape.pools))
        self.retention = Retention(limits, self._pools.tenant, self._outcomes)
        return self.retention

    @cached_property
    def _release_hints(self) -> ReleaseHints:
        tiers = [self._device] if self._host is None else [self._device, self._host.tier]
        return ReleaseHints(tiers, self._usage, self._retention.is_retained)

    def _limits(self, capacity: Iterable[int]) -> list[float]:
        return [size * self._variables.retain_share for size in capacity]
