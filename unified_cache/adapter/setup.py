"""What a cache is given at start-up. It outlasts every flush and change of role."""

from collections.abc import Callable
from dataclasses import dataclass

from sglang.srt.mem_cache.events import KVCacheEventRecorder
from torch import Stream, distributed

from unified_cache.adapter.hints.clock import SharedClock
from unified_cache.adapter.monitoring.monitor import Monitor
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.protocols import Sessions
from unified_cache.adapter.tenancy import Tenancy
from unified_cache.core.policies.base import Policy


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
