"""SGLang's device pools, as the rest of the adapter uses them. Each release has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable
from functools import cache
from typing import Protocol

import torch
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from torch import Tensor

from unified_cache.core.tree.key import Key, Namespace
from unified_cache.engine.request import Req, Row
from unified_cache.engine.role import Role


class RowTable(Protocol):
    """`ReqToTokenPool`, or its hybrid form."""

    device: torch.device
    req_to_token: Tensor
    mamba_ping_pong_track_buffer_size: int

    def available_size(self) -> int: ...

    def get_mamba_ping_pong_other_idx(self, index: int, /) -> int: ...


class Allocator(Protocol):
    size: int
    page_size: int

    def available_size(self) -> int: ...

    def get_kvcache(self) -> object: ...


class StateBuffers(Protocol):
    temporal: Tensor


class StatePool(Protocol):
    size: int
    mamba_cache: StateBuffers
    replayssm_spec_write_pos: Tensor | None


def concatenate(pieces: list[Tensor]) -> Tensor:
    """One tensor for reading only: it may be the single piece itself."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def own_copy(slots: Tensor) -> Tensor:
    """Rows are reused, and are 32-bit."""
    return slots.clone() if slots.dtype is torch.int64 else slots.long()


def is_all_window(allocator: Allocator) -> bool:
    """A model without full attention has one pool. The tree treats it as FULL."""
    return isinstance(allocator, PureSWATokenToKVPoolAllocator)


class PageTable(Protocol):
    """In shared memory, it maps FULL pages to window pages."""

    virtual_to_physical: Tensor

    def bind(self, virtual: Tensor, physical: Tensor, /) -> None: ...


class Pools(ABC):
    """Windows are numbered as in `windows`. All slots come in whole pages, so that the frees can be
    the allocators' segment calls, which do not wait for the device.
    """

    window_names: tuple[Hashable, ...]
    """The keys of a request's window cursors."""
    window_types: tuple[ComponentType, ...]
    window_host_pools: tuple[PoolName, ...]

    def __init__(self, params: CacheInitParams, windows: tuple[int, ...], has_state: bool) -> None:
        self.page: int = params.page_size
        self.windows = windows
        self.has_state = has_state
        self.rows: RowTable = params.req_to_token_pool
        self.allocator: Allocator = params.token_to_kv_pool_allocator
        # A state cannot be wound back by the one token that bigrams cost.
        self.bigram: bool = params.is_eagle and not has_state
        """Under EAGLE a position depends on the next token too, so a key is one shorter than its
        tokens. Lengths are converted by adding or subtracting this."""
        self.all_window = is_all_window(self.allocator)
        self.no_slots = torch.empty(0, dtype=torch.int64, device=self.rows.device)
        self._row_at = cache(self.rows.req_to_token.__getitem__)  # even a view is a torch call
        self._page_offsets = torch.arange(self.page, device=self.rows.device)

    @abstractmethod
    def needs_windows(self, role: Role) -> bool:
        """Whether a hit needs its window: not if the model rebuilds it, or it is received."""

    @abstractmethod
    def shares_memory(self) -> bool:
        """Whether the window pools trade memory with the others."""

    @abstractmethod
    def slot_bytes(self) -> tuple[int, ...]:
        """What a slot of each pool takes of shared memory. Empty if each pool has its own."""

    @abstractmethod
    def shared_bytes(self) -> int:
        """The size of the shared memory, if there are `slot_bytes`."""

    def capacity(self) -> tuple[int, ...]:
        """The slots of each pool, or the bytes of the one memory that they share."""
        if self.slot_bytes():
            return (self.shared_bytes(),)
        states = self.state_pool().size if self.has_state else 0
        window = getattr(self.allocator, "size_swa", 0)
        return self.tokens(), states, *[window] * len(self.windows)

    def tokens(self) -> int:
        """The size of the FULL pool. A hybrid allocator's own is that of its smallest."""
        return max(getattr(self.allocator, "size_full", 0), self.allocator.size)

    @abstractmethod
    def available_window_slots(self) -> int:
        """Of the first window pool."""

    # Keys

    @abstractmethod
    def key(self, radix_key: RadixKey) -> Key: ...

    @abstractmethod
    def key_of(self, req: Req, tokens: array[int], limit: int) -> Key:
        """Of some tokens in the request's namespace."""

    def request_key(self, req: Req, limit: int) -> Key:
        return self.key_of(req, req.full_untruncated_fill_ids, limit)

    def prompt_key(self, req: Req) -> Key:
        """All that can hit of a waiting request, which the scheduler may not have looked at."""
        return self.key_of(req, req.origin_input_ids, len(req.origin_input_ids) - 1)

    @abstractmethod
    def radix_key(self, tokens: array[int], namespace: Namespace) -> RadixKey:
        """The reverse of `key`."""

    @abstractmethod
    def tenant(self, namespace: Namespace) -> str:
        """The client's `cache_salt`, or else its `extra_key`, or else ""."""

    def tenant_of(self, req: Req) -> str:
        has_one = req.cache_salt or req.extra_key
        return self.tenant(self.request_key(req, 0).namespace) if has_one else ""

    @abstractmethod
    def cacheable_length(self, req: Req, up_to: int) -> int:
        """How many of the request's first `up_to` tokens another request could use."""

    # Rows

    def row(self, kv: Row) -> Tensor:
        return self._row_at(kv.req_pool_idx)

    def whole_pages(self, kv: Row, start: int, end: int) -> Tensor:
        """A row's slots from a page boundary on. It may end within a page, but owns all of that."""
        return (self.row(kv)[start : end : self.page, None] + self._page_offsets).view(-1)

    def window_start(self, kv: Row, window: int) -> int:
        """Where the window slots that the request owns begin."""
        cursor = kv.get_evicted_seqlen(self.window_names[window])
        return cursor if cursor > kv.cache_protected_len else kv.cache_protected_len

    @abstractmethod
    def window_floor(self, kv: Row) -> int:
        """The request gives up no window slot before this position."""

    @abstractmethod
    def protect(self, kv: Row, length: int) -> None:
        """Record that the tree owns this much of the row."""

    @abstractmethod
    def sent(self, req: Req) -> range:
        """The positions that a prefill server may have queued for sending while they were the
        request's own.
        """

    # Windows on their way to or from the host

    @abstractmethod
    def window_source(self, window: int, partners: Tensor) -> Tensor:
        """What a copy to the host calls the window slots of these FULL slots."""

    @abstractmethod
    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        """Give FULL slots the window slots that a load has allocated."""

    def window_target(self, window: int, slots: Tensor) -> Tensor:
        """What a load calls its window slots once they are bound."""
        return slots

    # States

    @abstractmethod
    def state_pool(self) -> StatePool:
        """The buffers that hold the states."""

    @abstractmethod
    def states_per_path(self) -> int:
        """The operator's cap, or -1."""

    @abstractmethod
    def take_state(self) -> Tensor | None:
        """A free state slot, if there is one."""

    @abstractmethod
    def donate_state(self, req: Req, replacement: Tensor) -> Tensor:
        """Trade the request's last tracked state for an empty slot."""

    @abstractmethod
    def copy_state(self, source: Tensor, target: Tensor) -> None: ...

    @abstractmethod
    def restart_replay(self, slots: Tensor) -> None:
        """Tell ReplaySSM that states which a load fills have no steps pending."""

    @abstractmethod
    def settle_replay(self, kv: Row) -> int:
        """Reset ReplaySSM's count of steps yet to reach a finished request's state; return it."""

    # Frees. Only the `Reclaimer` calls these.

    @abstractmethod
    def free_kv(self, slots: Tensor) -> None:
        """Free FULL slots that have no window slots left."""

    @abstractmethod
    def free_window(self, window: int, partners: Tensor) -> None:
        """Free the window slots of these FULL slots."""

    @abstractmethod
    def free_states(self, slots: Tensor) -> None: ...

    @abstractmethod
    def free_row(self, kv: Row, ranges: list[tuple[int, int]]) -> None:
        """Free ranges of a row, with the window slots that they still have."""

    @abstractmethod
    def free_request_states(self, req: Req, keep: int | None) -> None:
        """Free a request's working and tracking slots, but for the tracking slot `keep`."""

    @abstractmethod
    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        """Hand window slots from some FULL slots over to others."""

    def rebind_pages(self, table: PageTable, source: Tensor, target: Tensor) -> None:
        """`move_window` for shared memory."""
        pages = source[:: self.page] // self.page
        table.bind(target[:: self.page] // self.page, table.virtual_to_physical[pages])
        table.virtual_to_physical.index_fill_(0, pages, -1)
