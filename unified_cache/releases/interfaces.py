"""What the replay and CPU mode need from each release. Each class is one module's job."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from unified_cache.engine.objects import (
    Adder,
    Allocator,
    AttentionBackend,
    Batch,
    Layer,
    Req,
    Rows,
    SglangObject,
    TreeCache,
)
from unified_cache.releases.layout import Layout

Holding = Literal["evictable", "protected"]


class StatePool(NamedTuple):
    buffers: SglangObject
    slots: Allocator
    locate: Callable[[Tensor], Tensor]
    """Where in the buffers some slots lie at present."""


class ReplayPools(Protocol):
    """`replay_pools.py`: how a scheduler builds, counts and checks its pools."""

    row_width_option: str
    """What the table of rows calls its width."""

    @abstractmethod
    def choose_kernels(self, model_config: SglangObject) -> None:
        """As a scheduler does first. The scratch space for drafts may depend on them."""

    @abstractmethod
    def check_shared(self, configurator: SglangObject) -> None:
        """Raise what a server would, after sizing, as it builds the pools on shared memory."""

    @abstractmethod
    def state_slots(self, configurator: SglangObject) -> int:
        """How many a `KVCacheConfigurator` has settled on. On shared memory, to begin with."""

    @abstractmethod
    def bind(self, layout: Layout, rows: Rows, allocator: Allocator) -> None:
        """Tie newly built pools together."""

    @abstractmethod
    def state_pool(self, rows: Rows, allocator: Allocator) -> StatePool: ...

    @abstractmethod
    def window_size(self, cache: TreeCache, holding: Holding) -> int:
        """How many window slots the cache holds in that way."""

    @abstractmethod
    def evict(self, cache: TreeCache, tokens: int, window_tokens: int, states: int) -> None: ...

    @abstractmethod
    def invariant_checker(
        self, layout: Layout, cache: TreeCache, tokens: int, window_tokens: int
    ) -> SglangObject:
        """The scheduler's leak check, for pools of these capacities."""

    @abstractmethod
    def tree_check_enabled(self) -> AbstractContextManager[object]: ...


class ReplaySharedPools(Protocol):
    """`replay_shared_pools.py`: the pools under --enable-unified-memory."""

    extend_kernel: str
    """The dotted name of their one Triton kernel that has no CPU form."""

    @abstractmethod
    def build(self, layout: Layout, plain_rows: Callable[[], Rows]) -> tuple[Rows, Allocator]:
        """The buffer is as large as separate pools together."""

    @abstractmethod
    def window_allocators(self, allocator: Allocator) -> list[Allocator]: ...

    @abstractmethod
    def make_room_to_decode(self, cache: TreeCache, tokens: int) -> bool:
        """Evict as the scheduler does, and tell whether there is room."""


class ReplayBatches(Protocol):
    """`replay_batches.py`: requests and their batches."""

    req_class: Callable[..., Req]
    finish_length: Callable[[int], SglangObject]
    has_checkpoint_levels: bool
    stand_ins: Mapping[str, object]
    """What to put in place of the dotted names that would need a model."""

    @abstractmethod
    def new_batch(
        self, reqs: list[Req], cache: TreeCache, model_config: SglangObject, chunked: Req = None
    ) -> Batch: ...

    @abstractmethod
    def prepare_lazy_tracking(self, batch: Batch, grid: int) -> bool:
        """Find a slot for a batch of one request at a tracking boundary. False to skip it."""


class ReplayAdmission(Protocol):
    """`replay_admission.py`: the schedule policy of one scheduler, and the rules of admission."""

    adder_class: Callable[..., Adder]
    go_on: SglangObject
    """The adder's verdict when it can take more."""

    @abstractmethod
    def __init__(self, cache: TreeCache) -> None: ...

    @abstractmethod
    def order(self, waiting: list[Req], running: Batch, processed_tokens: int) -> list[Req]:
        """`processed_tokens` is the clock by which some policies age a waiting request."""

    @abstractmethod
    def chunk_limit(
        self, adder: Adder, req: Req, waiting: list[Req], processed_tokens: int
    ) -> int | None:
        """The most that the policy lets the next chunk of a prefill take."""

    @abstractmethod
    def is_closed(self, adder: Adder) -> bool: ...

    @abstractmethod
    def defers_state_slots(self, adder: Adder) -> bool:
        """Whether a request gets its working slot after admission, and not from its match."""

    @abstractmethod
    def match(self, adder: Adder, req: Req) -> None: ...


class CpuMode(Protocol):
    """`cpu_mode.py`: where a real server on a CPU meets the release."""

    transfer_stand_ins: Mapping[str, object]
    """What a prefill server needs in place of these dotted names, to send without CUDA."""
    shared_allocator: str
    """The module that launches the kernels of the shared pools' allocator."""

    @abstractmethod
    def state_layer(self, backend: AttentionBackend, layer_id: int) -> SglangObject:
        """The buffers of one recurrent layer."""

    @abstractmethod
    def locate(self, backend: AttentionBackend, slots: Tensor, in_window: bool) -> Tensor:
        """Where the slots in a request's row lie at present, in the FULL pool or the SWA pool."""

    @abstractmethod
    def store_kv(
        self, backend: AttentionBackend, layer: Layer, batch: Batch, keys: Tensor, values: Tensor
    ) -> None:
        """Write a batch's KV to the slots that SGLang has planned for it."""
