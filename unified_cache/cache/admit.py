"""A request's way in: find where it can resume, reserve that while it waits, and bring it there.

SGLang matches a waiting request again in every round, and may turn it down each time. So a match
only reserves the resume point. It counts as a use once the request has its slots.
"""

from torch import Tensor

from unified_cache.admission.gate import Gate
from unified_cache.cache.checkpoint import Planner
from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.cache.states import RequestStates
from unified_cache.core.eviction.priorities import Priorities
from unified_cache.core.eviction.tenants import TenantCap
from unified_cache.core.eviction.waiting import Waiting
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Node, previous_point
from unified_cache.core.tree.slots import Untracked
from unified_cache.core.tree.tier import Match, Tier
from unified_cache.engine.pools import concatenate
from unified_cache.engine.request import Req, Row, attempt_of, notes_of
from unified_cache.engine.role import Role
from unified_cache.host.tier import HostHit, HostTier
from unified_cache.storage.tier import StorageTier

Handle = Node | Match
"""SGLang's name for a place on the device. Only a probe that ends within a node gets a `Match`."""


class Hit(Untracked):
    handle: Handle
    depth: int
    """On the device."""
    host: HostHit | None
    """If the host can resume deeper."""
    kv_depth: int
    """How deep FULL KV alone matches, in either tier."""
    track_state_at: int
    """Where the request should track a state, at a fork or its margin, if that is past the hit."""


class Matcher:
    """Finds where a prompt can resume, and changes nothing."""

    def __init__(self, *, device: Tier, host: HostTier | None, setup: Setup) -> None:
        self.device = device
        self.host = host
        self._state_grid = setup.state_grid
        self._no_slots = setup.pools.no_slots

    def probe(self, key: Key) -> Hit:
        """For a caller that brings no request."""
        match = self.on_device(key)
        node, depth, kv_depth = match
        on_host = None
        if (deeper := self.on_host(key)) is not None:
            kv_depth = max(kv_depth, deeper.kv_depth)
            on_host = HostHit(deeper.node, deeper.depth, depth) if deeper.depth > depth else None
        handle = node if node.resumable and node.end == depth else match
        return Hit(handle, depth, on_host, kv_depth, self.on_state_grid(kv_depth))

    def on_device(self, key: Key) -> Match:
        match = self.device.match(key)
        if self.host is None or not self.device.shape.has_state:
            return match
        node = match.node
        while node in self.host.loading:  # its state cannot be copied yet
            node = previous_point(node)
        return Match(node, node.end, match.kv_depth)

    def on_host(self, key: Key) -> Match | None:
        return None if self.host is None else self.host.tier.match(key)

    def on_state_grid(self, depth: int) -> int:
        """The last position at which the scheduler can track a state. 0 if the model has none."""
        return depth - depth % self._state_grid if self._state_grid else 0

    def slots(self, handle: Handle, length: int | None = None) -> Tensor:
        """The FULL slots down to a handle, or the first `length` of them."""
        node, depth = handle[:2] if isinstance(handle, Match) else (handle, handle.end)
        path = concatenate(self.device.tree.pieces(node) or [self._no_slots])
        length = depth if length is None else length
        return path if length == node.end else path[:length]


class Restorer:
    """Brings a hit to its request: a copy of the state, or the whole resume point from the host."""

    def __init__(self, *, reclaimer: Reclaimer, states: RequestStates, role: Role) -> None:
        self._device = reclaimer.device
        self._host = reclaimer.host
        self._reclaimer = reclaimer
        self._states = states
        # On a decode server, the request's slot is receiving the state after the whole prompt.
        self._loads_state = self._device.shape.has_state and role is not Role.DECODE

    def stage_state(self, kv: Row, point: Node, slot_comes_later: bool) -> Node:
        """Have the next forward pass copy the point's state. With no slot to copy it to, the match
        is a miss, and this returns the root.
        """
        if point.end and not (kv.holds_mamba or slot_comes_later):
            slot = self._states.unused_slot()
            if slot is None:
                lock = self._device.lock(point)
                slot = self._states.new_slot()
                self._device.unlock(lock)
            if slot is None:
                point = self._device.tree.root
            else:
                kv.mamba_pool_idx = slot[0]
        if point.end:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = point.state, False
        else:
            self.cancel_state(kv)
        return point

    @staticmethod
    def cancel_state(kv: Row) -> None:
        if kv.mamba_cow_src_index is not None:
            kv.mamba_cow_src_index, kv.mamba_needs_clear = None, kv.holds_mamba

    def unstage_state(self, kv: Row) -> None:
        """The request goes on waiting, so it gives back the slot that its match has taken."""
        if kv.holds_mamba:
            self._reclaimer.give_up_state(kv.mamba_pool_idx.unsqueeze(0))
            kv.mamba_pool_idx = None
        self.cancel_state(kv)

    def load_back(self, req: Req, handle: object) -> Node:
        """Load everything that the match promised, or nothing. Return where the request resumes."""
        host, anchor, kv = self._host, req.last_node, req.kv
        if host is None or (source := host.loadable(handle)) is None:
            return anchor
        device_lock, host_lock = self._device.lock(anchor), host.tier.lock(source)
        point = working = fresh = None
        if self._loads_state:
            fresh = None if kv.holds_mamba else self._states.new_slot()
            working = kv.mamba_pool_idx.unsqueeze(0) if kv.holds_mamba else fresh
        if working is not None or not self._loads_state:
            # The load may remap FULL slots whose old window slots are still in the backlog.
            self._reclaimer.free_all()
            point = host.load(source, anchor, working)
        self._device.unlock(device_lock)
        host.tier.unlock(host_lock)
        if point is None:
            if fresh is not None:
                self._reclaimer.give_up_state(fresh)
            return anchor
        if working is not None:
            kv.mamba_pool_idx, kv.mamba_cow_src_index = working[0], None
            kv.mamba_needs_clear = False
        return point


class Admission:
    def __init__(
        self,
        *,
        matcher: Matcher,
        restorer: Restorer,
        planner: Planner,
        usage: Usage,
        priorities: Priorities,
        hints: Hints,
        setup: Setup,
    ) -> None:
        self.storage: StorageTier | None = None
        self.gate: Gate | None = None
        self._matcher = matcher
        self._restorer = restorer
        self._planner = planner
        self._usage = usage
        self._priorities = priorities
        self._hints = hints
        self._setup = setup
        self._pools = setup.pools
        self._device, self._host = matcher.device, matcher.host
        self._waiting = Waiting(self._device)
        tiers = [self._device] if self._host is None else [self._device, self._host.tier]
        self._caps = [tier.tenants for tier in tiers if isinstance(tier.tenants, TenantCap)]

    def protect(self, match: Match) -> Node:
        """A queued request would resume there, so make it a resume point that goes last."""
        point = self._device.point_at(match)
        self._waiting.protect(point)
        return point

    def _await(self, attempt: Attempt, match: Match) -> Node:
        point = self.protect(match)
        if attempt.awaited is not point:
            self._waiting.leave(attempt.awaited)
            attempt.awaited = point
        return point

    def _is_fetching(self, req: Req) -> bool:
        if self.storage is None:
            return False
        fetch = self.storage.fetches.by_request.get(req.cache_request_handle)
        return fetch is not None and not fetch.is_ready

    def preview(self, req: Req) -> Attempt | None:
        """What a waiting request would find now. None while a store is being asked."""
        if self._is_fetching(req):
            return None
        key, attempt = self._pools.prompt_key(req), Attempt()
        tiers = [self._matcher.on_device(key), *filter(None, [self._matcher.on_host(key)])]
        attempt.limit, attempt.kv_depth = key.length, max(match.kv_depth for match in tiers)
        hit = max(match.depth for match in tiers)
        self._usage.look_up(attempt, key, self._device.tree.root, hit)
        return attempt

    def look_ahead(self, req: Req) -> int | None:
        """How much of a new arrival would hit in any tier. None while a store is being asked."""
        if self._is_fetching(req):
            return None
        key = self._pools.prompt_key(req)
        match, on_host = self._matcher.on_device(key), self._matcher.on_host(key)
        if 2 * match.depth >= key.length:  # a cold request may wait too long to keep its part
            self._await(attempt_of(req), match)
        return max(match.depth, on_host.depth if on_host else 0)

    def reserve(self, req: Req, key: Key, copies_state: bool, slot_comes_later: bool) -> Hit:
        """Prepare a waiting request to resume. It may be turned down, so nothing counts as used.

        With `copies_state` it also gets the point's state, and a slot unless `slot_comes_later`.
        """
        match, attempt = self._matcher.on_device(key), attempt_of(req)
        point, kv_depth = self._await(attempt, match), match.kv_depth
        copies_state = copies_state and self._pools.has_state
        if copies_state:
            point = self._restorer.stage_state(req.kv, point, slot_comes_later)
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
        if copies_state and not attempt.admitted:
            # The scheduler must know now where to track; other forks can wait for admission.
            self._usage.look_up(attempt, key, point, depth)
            track_state_at = self._choose_state_fork(req, attempt)
            self._planner.place_margin(req, attempt, depth)
            if track_state_at <= depth:
                track_state_at = attempt.margin_depth
        else:
            track_state_at = self._matcher.on_state_grid(kv_depth)
        return Hit(point, point.end, on_host, kv_depth, track_state_at)

    def _choose_state_fork(self, req: Req, attempt: Attempt) -> int:
        """Where to track a state for other requests, or 0.

        SGLang 0.5 tracks one state for each chunk, so a nearby fork replaces the prompt's end.
        A prompt that its client retains keeps its end, unless it is the third to fork there.
        """
        fork, end = map(self._matcher.on_state_grid, (attempt.fork, attempt.length))
        attempt.skipped_fork = attempt.skipped_end = 0
        if fork > attempt.hit and attempt.length - fork < self._setup.traits.one_state_within:
            hint = self._hints.read(req).hint
            will_return = hint is not None and hint.lifetime and end > fork
            is_wanted = attempt.is_known_fork(fork) or not will_return
            if not (is_wanted and self._usage.policy.placement.prefers_fork(attempt, fork)):
                fork, attempt.skipped_fork = 0, fork
            elif end > fork:
                attempt.skipped_end = end
        return fork

    def fork_at(self, req: Req, attempt: Attempt, depth: int) -> None:
        """Have a request that is about to be admitted take a checkpoint there, unless it is 0."""
        attempt.followed_to = depth
        if depth and self._pools.has_state:
            end = self._matcher.on_state_grid(attempt.length)
            if depth < end and attempt.length - depth < self._setup.traits.one_state_within:
                attempt.skipped_end = end
            self._planner.track_for_followers(req, attempt, attempt.hit)

    def allocated(self, req: Req) -> None:
        """A chunk has its slots: the first sure sign that a match is really used."""
        notes = notes_of(req)
        if req.kv_hints is not None:
            self._hints.read(req)
        # A streaming session's turn resumes from the session, whatever the tree has.
        attempt = self.admit(req) if isinstance(req.last_node, Node) else Attempt()
        if notes.misses is None:  # a request counts at its first admission only
            if self.gate is not None:
                self.gate.admitted(req, attempt)
            self._setup.monitor.admitted(req, notes, attempt)

    def admit(self, req: Req) -> Attempt:
        """Record that the request resumes from its last node, unless that has been done."""
        attempt = attempt_of(req)
        if not attempt.admitted:
            point, pools = req.last_node, self._pools
            if not point.end:  # SGLANG_RADIX_FORCE_MISS discards the match, but not the state copy
                self._restorer.cancel_state(req.kv)
            # A decode server matches a prompt to its very end; the others leave one token.
            matched = max(point.end, attempt.kv_depth) + pools.bigram
            key = pools.request_key(req, max(len(req.full_untruncated_fill_ids) - 1, matched))
            self._waiting.admitted(attempt.awaited or point)
            if not point.resumable:  # a lock that kept only the KV: nothing is restored from there
                point = self._device.tree.root
            if not pools.has_state:
                self._planner.place_margin(req, attempt, point.end)
            if self._setup.counts_priority:
                # Priorities must follow the use that `admit` records, and then need what it finds.
                self._priorities.admitting(attempt)
                self._usage.admit(attempt, key, point)
                self._priorities.admitted(attempt)
            else:
                if attempt.priority:
                    attempt.priority = 0
                    self._setup.monitor.ignored_priority()
                self._usage.admit(attempt, key, point)
            if self._host is not None:
                self._host.keep(point)
            for cap in self._caps:
                cap.admitted(pools.tenant(key.namespace))
            if req.kv_hints is not None or self._hints.retention is not None:
                notes, step = notes_of(req), self._setup.checkpoint_step
                depths = (tokens - pools.bigram for tokens in notes.breakpoints)
                attempt.breakpoints = tuple(range(end - step + 1, end + 1) for end in depths)
                self._hints.admitted(notes.hint, attempt, key, point)
        return attempt
