"""SGLang's device pools, as the rest of the adapter uses them."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from unified_cache.core.key import Key
from unified_cache.core.tier import Shape, Tier


def concatenate(pieces: list[Tensor]) -> Tensor:
    """One tensor for reading only: it may be the single piece itself."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class Pools(ABC):
    """Windows are numbered as in `shape`. All slots come in whole pages, so that the frees can be
    the allocators' segment calls, which do not wait for the device.
    """

    window_names: tuple[Any, ...]
    """The keys of a request's window cursors."""

    def __init__(self, params: Any, shape: Shape) -> None:
        self.shape = shape
        self.rows = params.req_to_token_pool
        self.allocator = params.token_to_kv_pool_allocator
        # A state cannot be wound back by the one token that bigrams cost.
        self.bigram = params.is_eagle and not shape.has_state

    def key(self, radix_key: Any) -> Key:
        namespace = radix_key.extra_key, radix_key.cache_salt
        return Key(radix_key.token_ids, namespace, radix_key.limit, self.bigram)

    def request_key(self, req: Any, limit: int) -> Key:
        namespace = req.extra_key, req.cache_salt or None
        return Key(req.full_untruncated_fill_ids, namespace, limit, self.bigram)

    def row(self, req: Any) -> Tensor:
        return self.rows.req_to_token[req.kv.req_pool_idx]

    def free(self, tier: Tier) -> None:
        """Return what the tier has given up, with one call for each pool."""
        # Windows first: they are named by their FULL partners.
        for number, window in enumerate(tier.windows):
            if window.freed:
                self.free_window(number, concatenate(window.freed))
                window.freed.clear()
        if tier.freed:
            self.free_kv(concatenate(tier.freed))
            tier.freed.clear()
        if tier.states.freed:
            self.free_states(concatenate(tier.states.freed))
            tier.states.freed.clear()

    def window_start(self, req: Any, window: int) -> int:
        """Where the window slots that the request owns begin."""
        kv = req.kv
        return max(kv.get_evicted_seqlen(self.window_names[window]), kv.cache_protected_len)

    def retire_window(self, req: Any, window: int, up_to: int) -> None:
        """Free the request's window slots before a page boundary."""
        start = max(self.window_start(req, window), self.window_floor(req))
        if start < up_to:
            self.free_window(window, self.row(req)[start:up_to])
            req.kv.set_evicted_seqlen(self.window_names[window], up_to)

    @abstractmethod
    def window_floor(self, req: Any) -> int:
        """The request frees no window slot before this position."""

    @abstractmethod
    def protect(self, req: Any, length: int) -> None:
        """Record that the tree owns this much of the request's row."""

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
    def settle_replay(self, req: Any) -> int:
        """How many steps ReplaySSM has yet to apply to a finished request's state."""
