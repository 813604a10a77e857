"""What a cache is given at start-up. It outlasts every flush and change of role."""

from collections.abc import Callable
from dataclasses import dataclass

from sglang.srt.mem_cache.events import KVCacheEventRecorder
from torch import Stream, distributed

from unified_cache.core.policies.base import Policy
from unified_cache.engine.pools import Pools
from unified_cache.engine.ranks import SharedClock
from unified_cache.engine.request import Sessions
from unified_cache.metrics.monitor import Monitor
from unified_cache.settings import Variables


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How the scheduler of one SGLang release behaves."""

    one_state_within: float
    """A fork's state takes the place of the prompt end's, if they are closer than this."""
    sessions_resume_from_checkpoints: bool
    """Whether a streaming session can resume from a state other than its working one."""
    compacts_slowly: bool
    """Whether making room for a state in shared memory can take a Python loop over many pages."""
    batch_share: int
    """With states, an eviction frees one part in this many of what is evictable. A larger batch
    costs hits, and a smaller one the scheduler's time."""
    streams_to_fence: Callable[[], list[Stream]]
    """The streams that could write to an evicted slot. They then wait for its copy to the host.
    If there are none, the scheduler has to wait."""
    pipeline_lag: int
    """How many rounds the next pipeline stage may run behind."""
    isend: Callable[..., distributed.Work]


@dataclass(frozen=True, kw_only=True)
class Setup:
    pools: Pools
    tokens: int
    capacity: tuple[int, ...]
    slot_bytes: tuple[int, ...]
    """These three are as in `pools`, but alike on all pipeline stages. Decisions must use these."""
    traits: Traits
    new_policy: Callable[[], Policy]
    monitor: Monitor
    variables: Variables
    counts_priority: bool
    clock: SharedClock
    sessions: Sessions
    """SGLang's streaming sessions."""
    has_radix_sessions: bool
    kv_events: KVCacheEventRecorder
    chunk: int
    """The most tokens in a prefill batch."""
    state_grid: int
    """The spacing of the positions at which a prefill can track a state, or 0."""
    tracks_states: bool
    """Whether requests copy their states aside as they go."""
    replays_window: bool
    """Whether the model computes the last window again after a hit."""
    # These two evict as SGLang's own allocations do, which know how its pools share memory.
    make_room_for_state: Callable[[], None]
    make_room_for_load: Callable[[int], bool]
    """Evicts until that many FULL slots are free. False if they cannot be."""

    @property
    def checkpoint_step(self) -> int:
        """The spacing of the positions at which a checkpoint can be."""
        return self.state_grid or self.pools.page
