"""Builds all that a flush discards: the tiers, the history, the policy and a request's steps."""

from dataclasses import replace
from operator import mul

import torch
from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.runtime_context import get_schedule

from unified_cache.admission.bursts import Bursts
from unified_cache.admission.gate import Gate
from unified_cache.admission.line import Line
from unified_cache.cache.accounts import Accounts
from unified_cache.cache.admit import Admission, Matcher, Restorer
from unified_cache.cache.breakpoints import Cuts
from unified_cache.cache.checkpoint import Checkpoints, Inserter, Planner
from unified_cache.cache.decode import RequestWindows
from unified_cache.cache.evict import Evictor
from unified_cache.cache.finish import Finish
from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.setup import Setup
from unified_cache.cache.states import RequestStates
from unified_cache.core.counters import Counters
from unified_cache.core.eviction.priorities import Priorities
from unified_cache.core.eviction.sessions import RadixSessions
from unified_cache.core.eviction.tenants import TenantCap
from unified_cache.core.history.history import History
from unified_cache.core.history.misses import Misses
from unified_cache.core.history.usage import Usage, note_eviction
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Shape, Tier
from unified_cache.engine.flags import is_order_typed
from unified_cache.engine.role import Role
from unified_cache.host.pools import HostPools
from unified_cache.host.tier import HostTier
from unified_cache.host.transfers import Transfers
from unified_cache.metrics.kv_events import Events
from unified_cache.storage.identity.weights import Provenance
from unified_cache.storage.store import Store
from unified_cache.storage.tier import StorageTier


class Contents:
    """Wired for one role. `api.Cache` passes each of SGLang's calls to one of these parts."""

    def __init__(self, setup: Setup, role: Role, host_pools: HostPools | None) -> None:
        self.role = role
        self.storage: StorageTier | None = None
        self._setup = setup
        self._host_pools = host_pools
        self._provenance = Provenance()
        self._build_tiers()
        self._build_steps()
        self._connect_listeners()
        admits = setup.variables.admission and role in (Role.STANDALONE, Role.PREFILL)
        self.gate = self.admission.gate = self._build_gate() if admits else None

    def _build_tiers(self) -> None:
        setup, host_pools = self._setup, self._host_pools
        pools, counters = setup.pools, setup.monitor.counters
        needs_windows, slot_bytes = pools.needs_windows(self.role), setup.slot_bytes
        shape = Shape(pools.page, pools.windows, pools.has_state, needs_windows, slot_bytes)
        history = History(pools.page, max(setup.tokens, host_pools.tokens if host_pools else 0))

        self.policy = setup.new_policy()
        self.device = self._new_tier(shape, counters)
        self.usage = Usage(history, self.policy, counters)
        self.host: HostTier | None = None
        if host_pools is not None and host_pools.cache_prefixes:
            self.host = self._build_host(host_pools)
        else:
            self.policy.attach(self.device, None, False)
        self._tiers = [self.device] if self.host is None else [self.device, self.host.tier]
        misses = Misses(shape, history, setup.checkpoint_step, pools.bigram)
        setup.monitor.watch(self._tiers, self.usage, misses)

    def _new_tier(self, shape: Shape, counters: Counters) -> Tier:
        policy, share, cap = self.policy, self._setup.variables.tenant_share, None
        if share < 1:
            cap = TenantCap(share, self._setup.pools.tenant, shape.pools, shape.slot_bytes)
        rank = policy.rank_in_shared_memory if shape.slot_bytes else policy.rank
        tier = Tier(shape, rank, torch.cat, counters, cap)
        tier.observe(policy)
        return tier

    def _build_host(self, host_pools: HostPools) -> HostTier:
        setup, device, pools = self._setup, self.device, self._setup.pools
        windows = host_pools.window_pools(pools) if device.shape.needs_windows else []
        shape = replace(device.shape, windows=pools.windows if windows else (), slot_bytes=())
        tier = self._new_tier(shape, Counters())  # the metrics count only the device's
        # A decode server's slots are written from the network, and shared memory moves its pages.
        is_plain = self.role in (Role.STANDALONE, Role.PREFILL) and not device.shape.slot_bytes
        transfers = Transfers(
            host_pools,
            pools=pools,
            windows=windows,
            make_room_for_load=setup.make_room_for_load,
            monitor=setup.monitor,
            streams_to_fence=setup.traits.streams_to_fence if is_plain else list,
        )
        self.policy.attach(device, tier, transfers.write_policy == "write_back")
        host = HostTier(
            device=device, tier=tier, pools=pools, transfers=transfers, usage=self.usage
        )
        host.on_lost = setup.monitor.loss_counter(transfers.write_policy)
        return host

    def _build_steps(self) -> None:
        setup, role, policy, usage = self._setup, self.role, self.policy, self.usage
        device, host, pools = self.device, self.host, setup.pools

        self.reclaimer = reclaimer = Reclaimer(device=device, host=host, pools=pools, role=role)
        self.evictor = Evictor(reclaimer=reclaimer, policy=policy, setup=setup)
        self.accounts = Accounts(tiers=self._tiers, pools=pools, reclaimer=reclaimer)

        lowest_first = get_schedule().schedule_low_priority_values_first
        prioritised = [] if policy.keeps_to_stock else self._tiers
        self.priorities = Priorities(prioritised, usage, lowest_first)
        self.hints = hints = Hints(device=device, host=host, usage=usage, setup=setup)
        self.cuts = Cuts(hints=hints, setup=setup) if pools.has_state else None
        self.radix_sessions = RadixSessions(*self._tiers)

        states = RequestStates(reclaimer=reclaimer, setup=setup)
        self.windows = windows = RequestWindows(
            reclaimer=reclaimer,
            placement=policy.placement,
            setup=setup,
            locks_snapshots=policy.keeps_to_stock,
        )
        planner = Planner(windows=windows, states=states, usage=usage, setup=setup, role=role)
        self.matcher = Matcher(device=device, host=host, setup=setup)
        self.restorer = Restorer(reclaimer=reclaimer, states=states, role=role)
        self.admission = Admission(
            matcher=self.matcher,
            restorer=self.restorer,
            planner=planner,
            usage=usage,
            priorities=self.priorities,
            hints=hints,
            setup=setup,
        )
        self.inserter = Inserter(reclaimer=reclaimer, windows=windows, states=states, usage=usage)
        self.checkpoints = Checkpoints(
            planner=planner,
            inserter=self.inserter,
            windows=windows,
            evictor=self.evictor,
            hints=hints,
            setup=setup,
        )
        self.finish = Finish(reclaimer=reclaimer, usage=usage, hints=hints, setup=setup)
        self.events = [
            Events(tier.tree, setup.kv_events, medium, pools.radix_key, pools.bigram)
            for tier, medium in zip(
                self._tiers, (StorageMedium.GPU, StorageMedium.CPU), strict=False
            )
            if setup.kv_events.enabled
        ]

    def _build_gate(self) -> Gate:
        setup, schedule, pools = self._setup, get_schedule(), self._setup.pools
        room, request_tokens, holds = setup.tokens, 0, setup.monitor.holds
        if cost := setup.slot_bytes:
            room = setup.capacity[FULL] // cost[FULL]
            states = 1 + pools.rows.mamba_ping_pong_track_buffer_size if setup.tracks_states else 1
            windows = sum(map(mul, pools.windows, cost[WINDOW:]))
            request_tokens = (states * cost[STATE] + windows) // cost[FULL]
        if self.host is not None and self._host_pools is not None:
            is_exclusive = self.host.transfers.write_policy == "write_back"
            room = max(room, self._host_pools.tokens + room * is_exclusive)
        sign = -1 if schedule.schedule_low_priority_values_first else 1
        line = Line(
            device=self.device,
            room=room,
            chunk=setup.chunk,
            request_tokens=request_tokens,
            priority_sign=sign * schedule.enable_priority_scheduling,
            look_ahead=self.admission.look_ahead,
            preview=self.admission.preview,
            holds=holds,
        )
        bursts = Bursts(
            pools=pools,
            chunk=setup.chunk,
            step=setup.checkpoint_step,
            one_state_within=setup.traits.one_state_within,
        )
        return Gate(
            line=line,
            bursts=bursts if setup.tracks_states or not pools.has_state else None,
            fork_at=self.admission.fork_at,
            holds=holds,
            is_fcfs_typed=is_order_typed(),
            has_priorities=schedule.enable_priority_scheduling,
        )

    def _connect_listeners(self) -> None:
        """Who is told, and in which order, that a tier is about to drop a resume point."""
        setup, host, policy = self._setup, self.host, self.policy
        # Sessions and hints come last: they move on to the copy that the host may just have made.
        protections = [
            *([self.radix_sessions.dropping] if setup.has_radix_sessions else []),
            *([self.hints.dropping] if setup.variables.retain_share else []),
        ]
        self.device.on_drop += [
            note_eviction,
            policy.dropping,  # before the host, whose copy gets the worth that the policy passes on
            *([host.device_dropping] if host else []),
            setup.monitor.dropping,
            *protections,
        ]
        if host is not None:
            host.tier.on_drop += [policy.dropping, host.host_dropping, *protections]

    def use_storage(self, store: Store | None) -> None:
        """None stops using the one that is attached."""
        if self.storage is not None:
            self.storage.close()
        self.storage, host, pools = None, self.host, self._setup.pools
        # What a decode server keeps without its windows would be of no use to the others.
        is_partial = self.role is Role.DECODE and pools.windows and host and not host.tier.windows
        if store and host and self._host_pools and not is_partial:
            self.storage = StorageTier(
                store,
                host=host,
                host_pools=self._host_pools,
                pools=pools,
                usage=self.usage,
                provenance=self._provenance,
                priorities=self.priorities,
            )
        self.admission.storage = self.storage

    def close(self) -> None:
        """Break the cycles between the parts, so that they are freed as soon as this is dropped.

        The garbage collector would come late or never: it cannot see the nodes, so their number
        does not wake it, and a server freezes all that exists at start-up.
        """
        self.usage.on_reach.clear()
        if self.gate is not None:
            self.gate.close()
        self.admission.gate = None
        self.priorities.tiers.clear()
        self.device.close()
        if self.host is not None:
            self.host.close()
