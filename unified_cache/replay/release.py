"""What a replay needs from SGLang that differs between releases.

`Release` holds what the releases share. `v0_5.py` and `v1_0.py` each subclass it. A new release
needs a file only if it changes something here, and then subclasses the release before it. So that
a later release can still import an earlier one's file, those files import nothing from SGLang at
the top: they use `imported`, or import inside a method.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Literal, NamedTuple

from sglang.srt.runtime_context import get_schedule
from torch import Tensor

from unified_cache.engine.objects import Adder, Allocator, Batch, Req, Rows, SglangObject, TreeCache
from unified_cache.releases import for_release

WindowUse = Literal["evictable", "protected"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The pools that a replay asks a release to build."""

    device: str
    page: int
    tokens: int
    window_tokens: int
    states: int
    max_running: int
    row_width: int
    head_dim: int
    window_head_dim: int
    layer_count: int
    full_layer: int
    windows: Mapping[int, int]
    """The window length of each sliding-window layer."""
    state: SglangObject | None
    """The `Mamba2CacheParams`, if there are recurrent layers."""
    state_interval: int
    tracks_states: bool
    lazy_tracking: bool
    shared: bool

    @property
    def first_window(self) -> int | None:
        return next(iter(self.windows.values()), None)


class StatePool(NamedTuple):
    buffers: SglangObject
    slots: Allocator
    locate: Callable[[Tensor], Tensor]
    """Maps slots to their present places in `buffers`, which shared memory can change."""


def imported(name: str) -> SglangObject:
    """A class attribute that is imported from `sglang.srt` when it is first read."""
    return cached_property(lambda _: resolve_name(f"sglang.srt.{name}"))


class Release(ABC):
    req_class: Callable[..., Req]
    finish_length: Callable[[int], SglangObject]
    """Makes the finish reason of a request that has reached its output limit."""
    policy_class: Callable[..., SglangObject]
    """Orders the waiting queue."""
    adder_class: Callable[..., Adder]
    verdicts: SglangObject
    """The enum that the adder answers with."""
    batch_class = imported("managers.schedule_batch:ScheduleBatch")
    no_speculation = imported("speculative.spec_info:SpeculativeAlgorithm.NONE")
    evict_params = imported("mem_cache.base_prefix_cache:EvictParams")
    observer_class = imported(
        "managers.scheduler_components.pool_stats_observer:SchedulerPoolStatsObserver"
    )
    checker_class = imported(
        "managers.scheduler_components.invariant_checker:SchedulerInvariantChecker"
    )

    has_checkpoint_levels: bool
    row_width_option: str
    """The name of `ReqToTokenPool`'s parameter for the width of a row."""
    stand_ins: Mapping[str, object] = MappingProxyType({})
    """Replacements, by dotted name, for what would need a model."""

    # Sizing a real launch line

    @abstractmethod
    def choose_kernels(self, model_config: SglangObject) -> None:
        """Choose the model's kernels, on which the scratch space for drafts may depend."""

    @abstractmethod
    def check_shared(self, configurator: SglangObject) -> None:
        """Raise what a server would, after sizing, as it builds the pools on shared memory."""

    def state_slots(self, configurator: SglangObject) -> int:
        """The states that a `KVCacheConfigurator` has chosen. Shared memory starts with these."""
        return get_schedule().max_mamba_cache_size

    # Pools

    @abstractmethod
    def build_shared(
        self, layout: Layout, plain_rows: Callable[[], Rows]
    ) -> tuple[Rows, Allocator]:
        """Pools under --enable-unified-memory, in a buffer as large as separate pools together."""

    @abstractmethod
    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        """Tie newly built pools together."""

    @abstractmethod
    def state_pool(self, rows: Rows, allocator: Allocator) -> StatePool: ...

    @abstractmethod
    def window_allocators(self, allocator: Allocator) -> list[Allocator]:
        """The allocator of each window pool in shared memory."""

    @abstractmethod
    def window_size(self, cache: TreeCache, use: WindowUse) -> int:
        """How many of the cache's window slots are evictable, or protected."""

    @abstractmethod
    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None: ...

    @abstractmethod
    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        """Evict from shared memory as the scheduler does, and tell whether there is room."""

    @abstractmethod
    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
        """The scheduler's leak check, for pools of these capacities."""

    def tree_check_enabled(self) -> AbstractContextManager[object]:
        """A context in which the leak check also checks the cache's tree."""
        return nullcontext()

    # Batches

    @abstractmethod
    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch: ...

    @abstractmethod
    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        """Find a slot for a batch of one request at a tracking boundary. False to skip it."""

    # Admission

    def new_policy(self, cache: TreeCache) -> SglangObject:
        schedule = get_schedule()
        return self.policy_class(
            schedule.schedule_policy,
            cache,
            cache.cache_controller is not None,
            schedule.enable_priority_scheduling,
            schedule.schedule_low_priority_values_first,
        )

    @abstractmethod
    def order(
        self, policy: SglangObject, waiting: list[Req], running: Batch, processed_tokens: int
    ) -> list[Req]:
        """`processed_tokens` is the clock by which some policies age a waiting request."""

    @abstractmethod
    def chunk_limit(
        self, policy: SglangObject, adder: Adder, req: Req, waiting: list[Req], processed: int
    ) -> int | None:
        """The most tokens that the policy lets the next chunk of a prefill take."""

    def is_closed(self, adder: Adder) -> bool:
        """Whether the adder takes no more requests in this step."""
        return adder.budget_state() == self.verdicts.OTHER

    def defers_state_slots(self, adder: Adder) -> bool:
        """Whether a request gets its working state slot after admission, and not from its match."""
        return False

    def match(self, cache: TreeCache, adder: Adder, req: Req) -> None:
        req.init_next_round_input(cache)


@cache
def release() -> Release:
    """The `Release` for the installed SGLang."""
    return for_release("unified_cache.replay.{}").RELEASE
