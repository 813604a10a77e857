"""All that a flush discards, wired together for one role. Each part is given those above it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from sglang.srt.disaggregation.kv_events import StorageMedium
from sglang.srt.environ import envs
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.runtime_context import get_schedule
from torch import Stream, distributed

from unified_cache.cache.accounts import Accounts
from unified_cache.cache.admit import Admission, Margins, Matcher, Restorer
from unified_cache.cache.checkpoint import Checkpoints, Placement, Store
from unified_cache.cache.decode import RequestWindows
from unified_cache.cache.evict import Evictor
from unified_cache.cache.finish import Release, StreamingTurns
from unified_cache.cache.hints import Hints
from unified_cache.cache.reclaim import Reclaimer
from unified_cache.cache.states import Snapshots
from unified_cache.core.counters import Counters
from unified_cache.core.eviction.priorities import Priorities
from unified_cache.core.eviction.sessions import RadixSessions
from unified_cache.core.eviction.tenants import TenantCap
from unified_cache.core.history.history import History
from unified_cache.core.history.misses import Misses
from unified_cache.core.history.usage import Usage
from unified_cache.core.policies.base import Policy
from unified_cache.core.tree.tier import Shape, Tier
from unified_cache.engine.pools import Pools
from unified_cache.engine.ranks import SharedClock
from unified_cache.engine.request import Sessions
from unified_cache.engine.role import Role
from unified_cache.host.pools import HostPools
from unified_cache.host.tier import HostTier
from unified_cache.host.transfers import Transfers
from unified_cache.metrics.kv_events import Events
from unified_cache.metrics.monitor import Monitor
from unified_cache.settings import Tenancy
from unified_cache.storage.identity.weights import Provenance
from unified_cache.storage.store import Store as AttachedStore
from unified_cache.storage.tier import StorageTier


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How one release's scheduler behaves."""

    one_state_within: float
    """A fork's state takes the place of the prompt end's, if they are closer than this."""
    sessions_resume_from_checkpoints: bool
    """Whether a streaming session can resume from a state other than its working one."""
    streams_to_fence: Callable[[], list[Stream]]
    """Those that could write to an evicted slot, if they may wait for its write-back in place of
    the scheduler."""
    pipeline_lag: int
    """How many rounds the next pipeline stage may run behind."""
    isend: Callable[..., distributed.Work]


@dataclass(frozen=True, kw_only=True)
class Setup:
    pools: Pools
    traits: Traits
    new_policy: Callable[[], Policy]
    monitor: Monitor
    tenancy: Tenancy
    counts_priority: bool
    clock: SharedClock
    sessions: Sessions
    kv_events: KVCacheEventRecorder
    state_grid: int
    """The spacing of the positions at which a prefill can track a state, or 0."""
    tracks_states: bool
    """Whether requests copy their states aside as they go."""
    replays_window: bool

    # These take the route of SGLang's own allocations, which knows how its pools share memory.
    make_room_for_state: Callable[[], None]
    make_room_for_load: Callable[[int], bool]
    """Evicts until that many FULL slots are free. False if they cannot be."""


class Contents:
    def __init__(self, setup: Setup, role: Role, host_pools: HostPools | None) -> None:
        self.role = role
        self.storage: StorageTier | None = None
        self._provenance = Provenance()
        self._pools, self._host_pools = setup.pools, host_pools
        self._tenant_share = setup.tenancy.tenant_share
        pools, traits, monitor = setup.pools, setup.traits, setup.monitor
        counters = monitor.counters

        # The trees, and what is known of their past.
        needs_windows, slot_bytes = pools.needs_windows(role), pools.slot_bytes()
        shape = Shape(pools.page, pools.windows, pools.has_state, needs_windows, slot_bytes)
        self.policy = policy = setup.new_policy()
        rank = policy.rank_in_shared_memory if slot_bytes else policy.rank
        self.device = device = Tier(shape, rank, torch.cat, counters, self._new_cap(shape))
        device.observe(policy)
        policy.attach(device)
        history = History(pools.page, max(pools.tokens(), host_pools.tokens if host_pools else 0))
        self.usage = usage = Usage(device, history, policy, counters)

        # The host tier, and the way back to the pools.
        if host_pools is not None and host_pools.cache_prefixes:
            reclaimer, host = self._build_host(setup, host_pools)
        else:
            reclaimer, host = Reclaimer(device, pools, role, None), None
        self.reclaimer, self.host = reclaimer, host
        tiers = [device] if host is None else [device, host.tier]
        self.evictor = Evictor(device, host, policy, reclaimer, monitor)
        self.accounts = Accounts(tiers, pools, reclaimer)

        # What clients say of their requests.
        lowest_first = get_schedule().schedule_low_priority_values_first
        self.priorities = Priorities(
            tiers if policy.yields_to_priority else [], usage, lowest_first
        )
        self.hints = hints = Hints(
            device, host, pools, usage, setup.tenancy, setup.clock, counters.hints
        )

        # A request's way in.
        snapshots = Snapshots(pools, reclaimer, setup.tracks_states, setup.make_room_for_state)
        self.matcher = matcher = Matcher(device, host, setup.state_grid, pools.no_slots)
        self.restorer = restorer = Restorer(device, host, pools, snapshots, reclaimer, role)
        misses = Misses(shape, history, setup.state_grid or pools.page, pools.bigram)
        can_choose = setup.tracks_states if shape.has_state else not shape.resumes_anywhere
        leaves_margins = policy.leaves_margins and can_choose
        margins = Margins(pools, policy, setup.state_grid) if leaves_margins else None
        self.admission = Admission(
            device,
            host,
            pools,
            matcher,
            restorer,
            usage,
            policy,
            margins,
            misses,
            monitor,
            self.priorities,
            setup.counts_priority,
            hints,
            [tier.holdings for tier in tiers if isinstance(tier.holdings, TenantCap)],
            traits.one_state_within,
        )

        # Its checkpoints.
        self.windows = windows = RequestWindows(
            device,
            pools,
            reclaimer,
            setup.sessions,
            holds_snapshots=policy.holds_snapshots,
            replays_window=setup.replays_window,
            host_has_windows=host is not None and bool(host.tier.windows),
        )
        grid = setup.state_grid if setup.tracks_states else 0
        placement = Placement(
            device, pools, windows, snapshots, usage, policy, counters, role, grid
        )
        locks_states = policy.holds_snapshots and not envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get()
        self.store = store = Store(device, usage, reclaimer, locks_states)
        self.checkpoints = Checkpoints(
            device,
            host,
            pools,
            placement,
            margins,
            store,
            windows,
            snapshots,
            self.evictor,
            hints,
            policy,
            counters,
            role,
        )

        # Its way out.
        turns = StreamingTurns(setup.sessions, pools, traits.sessions_resume_from_checkpoints)
        self.release = Release(device, host, usage, policy, turns, reclaimer, monitor, hints)

        # Those who watch.
        monitor.watch(tiers, usage)
        self.radix_sessions = RadixSessions(*tiers)
        self.events = [
            Events(tier.tree, setup.kv_events, medium, pools.radix_key, pools.bigram)
            for tier, medium in zip(tiers, (StorageMedium.GPU, StorageMedium.CPU), strict=False)
            if setup.kv_events.enabled
        ]

    def close(self) -> None:
        """Break the parts' cycles, so that they are freed as soon as this is dropped.

        The garbage collector would come late or never: it cannot see the nodes, so their number
        does not wake it, and a server freezes all that exists at start-up.
        """
        self.usage.on_reach.clear()
        self.priorities.tiers.clear()
        self.device.close()
        if self.host is not None:
            self.host.close()

    def use_storage(self, store: AttachedStore | None) -> None:
        """Or stop using it."""
        if self.storage is not None:
            self.storage.close()
        self.storage, host, pools = None, self.host, self._pools
        # What a decode server keeps without its windows would be of no use to the others.
        is_partial = self.role is Role.DECODE and pools.windows and host and not host.tier.windows
        if store and host and self._host_pools and not is_partial:
            self.storage = StorageTier(
                store, host, self._host_pools, pools, self.usage, self._provenance, self.priorities
            )
        self.admission.storage = self.storage

    def _new_cap(self, shape: Shape) -> TenantCap | None:
        if self._tenant_share is None:
            return None
        return TenantCap(self._tenant_share, self._pools.tenant, shape.pools, shape.slot_bytes)

    def _build_host(self, setup: Setup, host_pools: HostPools) -> tuple[Reclaimer, HostTier]:
        device, pools, policy = self.device, setup.pools, self.policy
        windows = host_pools.window_pools(pools) if device.shape.needs_windows else []
        shape = replace(device.shape, windows=pools.windows if windows else (), slot_bytes=())
        counters = Counters()  # the metrics are the device's
        tier = Tier(shape, policy.rank, torch.cat, counters, self._new_cap(shape))
        tier.observe(policy)
        # A decode server's slots are written from the network, and shared memory moves its pages.
        is_plain = self.role in (Role.STANDALONE, Role.PREFILL) and not device.shape.slot_bytes
        streams = setup.traits.streams_to_fence if is_plain else list
        transfers = Transfers(
            host_pools, pools, windows, setup.make_room_for_load, setup.monitor, streams
        )
        policy.attach_host(tier, is_exclusive=transfers.write_policy == "write_back")
        reclaimer = Reclaimer(device, pools, self.role, (tier, transfers))
        host = HostTier(device, tier, pools, transfers, reclaimer, self.usage)
        host.on_lost = setup.monitor.loss_counter(transfers.write_policy)
        return reclaimer, host
