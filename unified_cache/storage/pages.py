"""Moves bytes between the host's pools and an object."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost
from torch import Tensor

from unified_cache.core.tree.slots import STATE
from unified_cache.engine.objects import SglangObject
from unified_cache.host.pools import HostPools
from unified_cache.storage.format import Run, StoredObject

_ALIGNMENT = 8


class CancelledError(Exception):
    """The scheduler no longer wants the job, and may have freed its slots."""


class HostPool(Protocol):
    layout: str
    pin_memory: bool
    storage_format_tag: str | None

    def get_dummy_flat_data_page(self) -> Tensor: ...

    def get_data_page(self, index: int, /) -> Tensor: ...

    def set_from_flat_data_page(self, index: int, page: Tensor, /) -> None: ...


class _UnevenPool:
    """Gives the pages of a pool whose keys and values differ in width, as SGLang does not.

    A page is its keys, and then its values.
    """

    def __init__(self, pool: SglangObject) -> None:
        self._pool = pool
        self.layout, self.dtype, self.pin_memory = pool.layout, pool.dtype, False
        self.storage_format_tag = pool.storage_format_tag

    def get_dummy_flat_data_page(self) -> Tensor:
        return self.get_data_page(0)

    def get_data_page(self, index: int, /) -> Tensor:
        return torch.cat(self._halves(index))

    def set_from_flat_data_page(self, index: int, page: Tensor, /) -> None:
        keys, values = self._halves(index)
        keys.copy_(page[: len(keys)])
        values.copy_(page[len(keys) :])

    def _halves(self, index: int) -> list[Tensor]:
        """In both of the layouts that such a pool may have, a page's rows lie together."""
        pool = self._pool
        buffers = pool.k_buffer, pool.v_buffer
        return [each.view(pool.page_num, -1)[index // pool.page_size] for each in buffers]


class Part(NamedTuple):
    """One of the host pools that a slot indexes."""

    name: str
    pool: HostPool
    dtype: torch.dtype
    page_bytes: int


class Pages:
    def __init__(self, host: HostPools, names: Mapping[int, PoolName], page: int) -> None:
        self.parts: dict[int, list[Part]] = {}
        self.hold_still = host.group.layout_lease
        """Host pools that share their memory move pages about, whoever has locked them."""
        self._page = page
        for pool, name in names.items():
            sidecars = (spec.pool_name for spec in host.sidecars if spec.indices_from_pool == name)
            self.parts[pool] = [
                _part(each, host.group.get_entry(each).host_pool)
                for each in (name, *sorted(sidecars))
            ]

    def step(self, pool: int) -> int:
        return 1 if pool == STATE else self._page

    def size(self, runs: Iterable[Run]) -> int:
        return sum(
            _padded((end - start) // self.step(pool) * part.page_bytes)
            for pool, start, end in runs
            for part in self.parts[pool]
        )

    def places(self, stored: StoredObject) -> Iterator[tuple[int, int, Part, int]]:
        """Each page's pool, position and part, and its offset in the object."""
        offset = 0
        for pool, start, end in stored.runs:
            for part in self.parts[pool]:
                for position in range(start, end, self.step(pool)):
                    yield pool, position, part, offset
                    offset += part.page_bytes
                offset = _padded(offset)

    def describe(self) -> list[object]:
        """With `formats`, all that the meaning of those bytes depends on."""
        return [
            (
                pool,
                part.name,
                part.page_bytes,
                part.pool.layout,
                [str(getattr(part.pool, name, None)) for name in ("dtype", "temporal_dtype")],
            )
            for pool, parts in self.parts.items()
            for part in parts
        ]

    def formats(self) -> list[str | None]:
        """SGLang tags a pool whose pages have a byte order of their own."""
        return [part.pool.storage_format_tag for parts in self.parts.values() for part in parts]


def check_pools(host: HostPools) -> None:
    """Raises ValueError for a pool that cannot hand its pages over as bytes."""
    for entry in host.group.entries:
        _part(entry.name, entry.host_pool)


def _part(pool_name: PoolName | str, pool: HostPool) -> Part:
    name = str(getattr(pool_name, "value", pool_name))
    if isinstance(pool, AsymmetricMHATokenToKVPoolHost):
        pool = _UnevenPool(pool)
    is_pinned, pool.pin_memory = getattr(pool, "pin_memory", False), False
    try:
        page = pool.get_dummy_flat_data_page()
    except NotImplementedError as error:
        raise ValueError(f"SGLang cannot give this model's {name} pages as bytes") from error
    finally:
        pool.pin_memory = is_pinned
    return Part(name, pool, page.dtype, page.nbytes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class Lease:
    """A worker's right to some host slots. The scheduler can end it at any moment, and then waits
    for the copy of one page at the most.
    """

    def __init__(self, pages: Pages, slots: Mapping[int, tuple[int, Tensor]]) -> None:
        """`slots` gives each pool's first position, and the slots from there on."""
        self.pages = pages
        self._slots = slots
        self._indices: dict[int, list[int]] = {}
        self._copies: dict[tuple[str, int], Tensor] | None = None
        self._is_over = False
        self._lock = threading.Lock()

    def end(self) -> None:
        self._is_over = True
        with self._lock:
            self._copies = None

    def extent(self) -> tuple[int, int]:
        """In pages and in bytes."""
        parts = [
            (len(slots) // self.pages.step(pool), part.page_bytes)
            for pool, (_, slots) in self._slots.items()
            for part in self.pages.parts[pool]
        ]
        return sum(count for count, _ in parts), sum(count * size for count, size in parts)

    def move_out(self) -> None:
        """Go on from a copy, so that the slots can be freed."""
        with self._lock:
            self._copies = {
                (part.name, position): part.pool.get_data_page(self._index(pool, position)).clone()
                for pool, (start, slots) in self._slots.items()
                for part in self.pages.parts[pool]
                for position in range(start, start + len(slots), self.pages.step(pool))
            }

    def pack(self, stored: StoredObject, buffer: Tensor) -> None:
        buffer[-_ALIGNMENT:] = 0
        end = 0
        for pool, position, part, offset in self.pages.places(stored):
            if end < offset:
                buffer[end:offset] = 0
            end = offset + part.page_bytes
            with self._lock, self.pages.hold_still():
                if self._is_over:
                    raise CancelledError
                if self._copies is None:
                    page = part.pool.get_data_page(self._index(pool, position))
                else:
                    page = self._copies[part.name, position]
                buffer[offset:end] = page.contiguous().view(torch.uint8)

    def unpack(self, stored: StoredObject, buffer: Tensor) -> None:
        """A block may begin before the slots do."""
        for pool, position, part, offset in self.pages.places(stored):
            if pool in self._slots and position >= self._slots[pool][0]:
                page = buffer[offset : offset + part.page_bytes].view(part.dtype)
                with self._lock:
                    if self._is_over:
                        raise CancelledError
                    part.pool.set_from_flat_data_page(self._index(pool, position), page)

    def _index(self, pool: int, position: int) -> int:
        (start, slots), step = self._slots[pool], self.pages.step(pool)
        if pool not in self._indices:
            self._indices[pool] = slots[::step].tolist()  # host slots are in host memory
        return self._indices[pool][(position - start) // step]
