"""A request's way in: its match is reserved while it waits, and counts as a use once it runs."""

from dataclasses import dataclass
from functools import partial

from unified_cache.adapter.hints.actions import Hint
from unified_cache.adapter.hints.service import Hints
from unified_cache.adapter.host.tier import HostHit, HostTier
from unified_cache.adapter.margins import Margins
from unified_cache.adapter.matching import Hit, Matcher
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Req
from unified_cache.adapter.request import attempt_of, record_of
from unified_cache.adapter.restore import Restorer
from unified_cache.adapter.storage.tier import StorageTier
from unified_cache.core.attempt import Attempt
from unified_cache.core.key import Key
from unified_cache.core.misses import Misses
from unified_cache.core.node import Node
from unified_cache.core.policies.base import Policy
from unified_cache.core.priorities import Priorities
from unified_cache.core.tenant_cap import TenantCap
from unified_cache.core.tier import Match, Tier
from unified_cache.core.usage import Usage
from unified_cache.core.waiting import Waiting


@dataclass(eq=False)
class Admission:
    _device: Tier
    _host: HostTier | None
    _pools: Pools
    _matcher: Matcher
    _restorer: Restorer
    _usage: Usage
    _policy: Policy
    _margins: Margins | None
    _misses: Misses
    _monitor: Monitor
    _priorities: Priorities
    _counts_priority: bool
    _hints: Hints
    _caps: list[TenantCap]
    _one_state_within: float

    def __post_init__(self) -> None:
        self.storage: StorageTier | None = None
        self._waiting = Waiting(self._device)

    def protect(self, match: Match) -> Node:
        """A queued request would resume there, so make it a resume point that goes last."""
        point = self._device.point_at(match)
        self._waiting.protect(point)
        return point

    def reserve(self, req: Req, key: Key, restores: bool, has_slot_coming: bool) -> Hit:
        """Prepare a waiting request to resume. It may yet be turned down, so no clock moves.

        With `restores` it also gets its state: into a slot from here, unless it `has_slot_coming`.
        """
        match, attempt = self._matcher.on_device(key), attempt_of(req)
        point, kv_depth = self.protect(match), match.kv_depth
        if attempt.awaited is not point:
            self._waiting.leave(attempt.awaited)
            attempt.awaited = point
        restores = restores and self._pools.has_state
        if restores:
            point = self._restorer.stage_state(req.kv, point, has_slot_coming)
        depth, on_host = point.end, None
        # Only now, since making room for the state can change the host.
        if self._host is not None and (deeper := self._matcher.on_host(key)) is not None:
            kv_depth = max(kv_depth, deeper.kv_depth)
            if deeper.depth > depth:
                depth = deeper.depth
                on_host = HostHit(self._host.tier.point_at(deeper), depth, point.end)
        if self.storage is not None:
            kv_depth = max(kv_depth, min(self.storage.matched(req, depth), key.length))

        attempt.limit, attempt.offered, attempt.kv_depth = key.length, point.end, kv_depth
        if restores and not attempt.admitted:
            # The scheduler must know now where to track; other forks can wait for admission.
            self._usage.look_up(attempt, key, point, depth)
            state_fork = self._choose_state_fork(req, attempt)
            if self._margins is not None:
                attempt.margin = None
                self._margins.place(req, attempt, depth)
            if state_fork <= depth:
                state_fork = attempt.kept_margin
        else:
            state_fork = self._matcher.on_state_grid(kv_depth)
        return Hit(point, point.end, on_host, kv_depth, state_fork)

    def _choose_state_fork(self, req: Req, attempt: Attempt) -> int:
        """Where to track a state for other requests, or 0."""
        fork, end = map(self._matcher.on_state_grid, (attempt.fork, attempt.length))
        attempt.passed_fork = attempt.passed_end = 0
        if fork > attempt.hit and attempt.length - fork < self._one_state_within:
            hint = self._hint_of(req)
            will_return = hint is not None and hint.lifetime and end > fork
            is_wanted = attempt.is_third_at(fork) or not will_return
            if not (is_wanted and self._policy.prefers_fork(attempt, fork)):
                fork, attempt.passed_fork = 0, fork
            elif end > fork:
                attempt.passed_end = end
        return fork

    def _hint_of(self, req: Req) -> Hint | None:
        record = record_of(req)
        if req.kv_hints is not None and not record.has_read_hint:
            record.hint, record.has_read_hint = self._hints.read(req.kv_hints), True
        return record.hint

    def allocated(self, req: Req) -> None:
        """A chunk has its slots: the first sure sign that a match is really used."""
        record = record_of(req)
        if req.kv_hints is not None:
            self._hint_of(req)
        # A streaming session's turn resumes from the session, whatever the tree has.
        attempt = self.admit(req) if isinstance(req.last_node, Node) else Attempt()
        if record.misses is None:  # a request counts at its first admission only
            record.misses = ()
            if self._monitor.counts_request(req):
                prompt = len(req.origin_input_ids)
                hit = req.prefix_len if req.prefix_len < prompt else prompt
                key_of = partial(self._pools.request_key, req)
                record.misses = self._misses.explain(attempt, prompt, hit, key_of)
                self._monitor.admitted(req, record, hit, attempt.seen, key_of)

    def admit(self, req: Req) -> Attempt:
        """Record that the request resumes from its last node, unless that has been done."""
        attempt = attempt_of(req)
        if not attempt.admitted:
            point, pools = req.last_node, self._pools
            if not point.end:  # SGLANG_RADIX_FORCE_MISS discards the match, but not its copy
                self._restorer.cancel_state(req.kv)
            # A decode server matches a prompt to its very end; the others leave one token.
            matched = max(point.end, attempt.kv_depth) + pools.bigram
            key = pools.request_key(req, max(len(req.full_untruncated_fill_ids) - 1, matched))
            self._waiting.admitted(attempt.awaited or point)
            if not point.resumable:  # a lock that kept only the KV: nothing is restored from there
                point = self._device.tree.root
            if self._margins is not None and not pools.has_state:
                self._margins.place(req, attempt, point.end)
            if attempt.priority and not self._counts_priority:
                attempt.priority = 0
                self._monitor.ignored_priority()
            self._priorities.admitting(attempt)
            self._usage.admit(attempt, key, point)
            self._priorities.admitted(attempt)
            if self._host is not None:
                self._host.restored(attempt, point)
            for cap in self._caps:
                cap.admitted(pools.tenant(key.namespace))
            if req.kv_hints is not None or self._hints.retention is not None:
                self._hints.admitted(record_of(req).hint, attempt, key, point)
        return attempt
