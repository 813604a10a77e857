"""SGLang's device pools, as the rest of the adapter uses them."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator
from torch import Tensor

from unified_cache.adapter.disaggregation import is_decode_server
from unified_cache.core.backlog import Backlog
from unified_cache.core.key import Key, Namespace
from unified_cache.core.tier import Shape, Tier


def concatenate(pieces: list[Tensor]) -> Tensor:
    """One tensor for reading only: it may be the single piece itself."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def own_copy(slots: Tensor) -> Tensor:
    """Rows are reused, and are 32-bit."""
    return slots.clone() if slots.dtype is torch.int64 else slots.long()


def is_all_window(allocator: Any) -> bool:
    """A model without full attention has one pool. The tree treats it as FULL."""
    return isinstance(allocator, PureSWATokenToKVPoolAllocator)


class Pools(ABC):
    """Windows are numbered as in `shape`. All slots come in whole pages, so that the frees can be
    the allocators' segment calls, which do not wait for the device.
    """

    window_names: tuple[Any, ...]
    """The keys of a request's window cursors."""
    window_types: tuple[Any, ...]
    """Their `ComponentType`s."""
    window_host_pools: tuple[Any, ...]

    def __init__(self, params: Any, shape: Shape) -> None:
        self.shape = shape
        self.rows = params.req_to_token_pool
        self.allocator = params.token_to_kv_pool_allocator
        # A state cannot be wound back by the one token that bigrams cost.
        self.bigram = params.is_eagle and not shape.has_state
        self.all_window = is_all_window(self.allocator)
        self.no_slots = torch.empty(0, dtype=torch.int64, device=self.rows.device)
        self._row_at = cache(self.rows.req_to_token.__getitem__)  # even a view is a torch call
        self._page_offsets = torch.arange(shape.page, device=self.rows.device)
        self.deferred: list[Callable[[], None]] | None = None
        """While it is a list, the frees of a request's duplicates wait in it."""

    def row(self, req: Any) -> Tensor:
        return self._row_at(req.kv.req_pool_idx)

    def whole_pages(self, kv: Any, start: int, end: int) -> Tensor:
        """A row's slots from a page boundary on. It may end within a page, but owns all of that."""
        firsts = self._row_at(kv.req_pool_idx)[start : end : self.shape.page, None]
        return (firsts + self._page_offsets).view(-1)

    def free(self, tier: Tier, only_due: bool = False) -> None:
        """Return what the tier has given up, with one call for each pool."""
        everything = tier.freed.is_due or not only_due
        # Windows first: they are named by their FULL partners.
        for number, window in enumerate(tier.windows):
            if window.freed.is_due or (everything and window.freed):
                self.free_window(number, concatenate(window.freed))
                window.freed.clear()
        if everything and tier.freed:
            self.free_kv(concatenate(tier.freed))
            tier.freed.clear()
        if tier.states.freed:
            self.free_states(concatenate(tier.states.freed))
            tier.states.freed.clear()

    def sent(self, req: Any) -> range:
        """The positions whose slots a transfer may be reading, though the tree has not got them."""
        return range(0)

    def frees_can_wait(self) -> bool:
        """Only where the scheduler counts what waits as evictable, and evicts before it allocates.

        A decode server may not evict for windows, and in shared memory states would lack the room.
        """
        counts_windows = bool(self.shape.windows) and self.shape.needs_windows
        return counts_windows and not (is_decode_server() or self.shares_memory())

    def give_up_row(self, tier: Tier, kv: Any, ranges: list[tuple[int, int]]) -> bool:
        """Add the end of a row to the backlogs. False if the caller must free it at once."""
        if not (tier.freed.slack or (tier.windows and tier.windows[0].freed)):
            return False
        if len(ranges) != 1 or self.window_floor(kv) > ranges[0][0]:
            self.free(tier)  # waiting window slots may be named by this row
            return False
        start, end = ranges[0]
        if start < end:
            slots = self.whole_pages(kv, start, end)
            count = slots.numel()
            tier.freed.add(slots, count)
            for name, window in zip(self.window_names, tier.windows, strict=True):
                if (dead := kv.get_evicted_seqlen(name) - start) <= 0:
                    window.freed.add(slots, count)
                elif start + dead < end:
                    window.freed.add(slots[dead:], count - dead)
            self.free(tier, only_due=True)
        return True

    def window_start(self, req: Any, window: int) -> int:
        """Where the window slots that the request owns begin."""
        kv = req.kv
        cursor = kv.get_evicted_seqlen(self.window_names[window])
        return cursor if cursor > kv.cache_protected_len else kv.cache_protected_len

    def retire_window(
        self, req: Any, window: int, up_to: int, backlog: Backlog | None = None
    ) -> int:
        """Free the request's window slots before a page boundary, and return `window_start`."""
        own = self.window_start(req, window)
        if own >= up_to or (start := max(own, self.window_floor(req.kv))) >= up_to:
            return own
        partners = self.row(req)[start:up_to]
        if backlog is None:
            self.free_window(window, partners)
        else:
            backlog.add(own_copy(partners), up_to - start)
        req.kv.set_evicted_seqlen(self.window_names[window], up_to)
        return up_to

    def rebind_pages(self, table: Any, source: Tensor, target: Tensor) -> None:
        """`move_window` for shared memory, where a table maps FULL pages to window pages."""
        page = self.shape.page
        pages = source[::page] // page
        table.bind(target[::page] // page, table.virtual_to_physical[pages])
        table.virtual_to_physical.index_fill_(0, pages, -1)

    @abstractmethod
    def needs_windows(self) -> bool:
        """Whether a hit needs its window, now that the server has changed its role."""

    @abstractmethod
    def key(self, radix_key: Any) -> Key: ...

    @abstractmethod
    def request_key(self, req: Any, limit: int) -> Key: ...

    @abstractmethod
    def radix_key(self, tokens: "array[int]", namespace: Namespace) -> Any:
        """The reverse of `key`."""

    @abstractmethod
    def cacheable_length(self, req: Any, up_to: int) -> int:
        """How many of the request's first `up_to` tokens another request could use."""

    @abstractmethod
    def window_floor(self, kv: Any) -> int:
        """The request frees no window slot before this position."""

    @abstractmethod
    def protect(self, req: Any, length: int) -> None:
        """Record that the tree owns this much of the request's row."""

    @abstractmethod
    def shares_memory(self) -> bool:
        """Whether the window pools trade memory with the others."""

    @abstractmethod
    def free_kv(self, slots: Tensor) -> None:
        """Free FULL slots that have no window slots left."""

    @abstractmethod
    def free_window(self, window: int, partners: Tensor) -> None:
        """Free the window slots of these FULL slots."""

    @abstractmethod
    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        """Hand window slots from some FULL slots over to others."""

    @abstractmethod
    def window_source(self, window: int, partners: Tensor) -> Tensor:
        """What a copy to the host calls the window slots of these FULL slots."""

    @abstractmethod
    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        """Give FULL slots the window slots that a load has allocated."""

    def window_target(self, window: int, slots: Tensor) -> Tensor:
        """What a load calls its window slots once they are bound."""
        return slots

    @abstractmethod
    def make_room_for_load(self, cache: Any, tokens: int) -> bool:
        """Evict until that many FULL slots are free. False if they cannot be."""

    @abstractmethod
    def states_a_path(self) -> int:
        """The operator's cap, or -1."""

    @abstractmethod
    def donate_state(self, req: Any, replacement: Tensor) -> Tensor:
        """Trade the request's last tracked state for an empty slot."""

    @abstractmethod
    def state_pool(self) -> Any:
        """The buffers that hold the states."""

    @abstractmethod
    def take_state(self) -> Tensor | None:
        """A free state slot, if there is one."""

    @abstractmethod
    def free_states(self, slots: Tensor) -> None: ...

    @abstractmethod
    def copy_state(self, source: Tensor, target: Tensor) -> None: ...

    @abstractmethod
    def release_states(self, req: Any, keep: int | None = None) -> None:
        """Free a request's working and tracking slots, but for the tracking slot `keep`."""

    @abstractmethod
    def restart_replay(self, slots: Tensor) -> None:
        """Tell ReplaySSM that states which a load fills have no steps pending."""

    @abstractmethod
    def settle_replay(self, req: Any) -> int:
        """How many steps ReplaySSM has yet to apply to a finished request's state."""
