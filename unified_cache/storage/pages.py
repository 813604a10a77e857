"""Moves bytes between the host's pools and an object, a run of pages at a time.

The workers share the scheduler's GIL, so they make few calls, and none to torch where they can.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.unified import UnifiedPageEnvelopeHostPool
from torch import Tensor

from unified_cache.core.tree.slots import STATE
from unified_cache.engine.objects import SglangObject
from unified_cache.host.pools import HostPools
from unified_cache.storage.format import Run, StoredObject

Bytes = NDArray[np.uint8]
Slots = NDArray[np.int64]

_ALIGNMENT = 8


class CancelledError(Exception):
    """The scheduler no longer wants the job, and may have freed its slots."""


class Copier(Protocol):
    """`slots` has the first slot of each page, and `rows` a row for each, as SGLang flattens it."""

    page_bytes: int

    def read(self, slots: Slots, rows: Bytes) -> None: ...

    def write(self, slots: Slots, rows: Bytes) -> None: ...


class _OneByOne:
    """For a pool that has to put a page together, as that of states does."""

    def __init__(self, pool: SglangObject, page: Tensor) -> None:
        self._pool, self._dtype, self.page_bytes = pool, page.dtype, page.nbytes

    def read(self, slots: Slots, rows: Bytes) -> None:
        for slot, row in zip(slots.tolist(), rows, strict=True):
            row[:] = self._pool.get_data_page(slot).contiguous().view(torch.uint8).numpy()

    def write(self, slots: Slots, rows: Bytes) -> None:
        for slot, row in zip(slots.tolist(), rows, strict=True):
            self._pool.set_from_flat_data_page(slot, torch.from_numpy(row).view(self._dtype))


class _Strided:
    """For pages that lie at even distances. A page is its entry in each of the arrays in turn."""

    def __init__(self, arrays: list[Bytes], step: int) -> None:
        self._arrays, self._step = arrays, step
        self.page_bytes = sum(array[0].size for array in arrays)

    def read(self, slots: Slots, rows: Bytes) -> None:
        for array, pages, columns in self._pieces(slots, rows):
            columns[...] = array[pages]

    def write(self, slots: Slots, rows: Bytes) -> None:
        for array, pages, columns in self._pieces(slots, rows):
            array[pages] = columns

    def _pieces(self, slots: Slots, rows: Bytes) -> Iterator[tuple[Bytes, slice | Slots, Bytes]]:
        numbers, start = self._locate(slots) // self._step, 0
        is_a_run = len(numbers) == 1 or (np.diff(numbers) == 1).all()
        pages = slice(numbers[0], numbers[-1] + 1) if is_a_run else numbers
        for array in self._arrays:
            end = start + array[0].size
            yield array, pages, rows[:, start:end].reshape(len(rows), *array.shape[1:])
            start = end

    def _locate(self, slots: Slots) -> Slots:
        return slots


class _Shared(_Strided):
    """Under shared memory a slot's page moves about, unless the group's layout is leased."""

    def __init__(self, pool: SglangObject) -> None:
        super().__init__([_by_page(pool._host_page_buffer_view, pool.page_num)], pool.page_size)
        self._pool = pool

    def _locate(self, slots: Slots) -> Slots:
        translate, label = self._pool._shared_backing.translate_index, self._pool.pool_label
        return np.array([translate(label, slot) for slot in slots.tolist()])


def _by_page(buffer: Tensor, pages: int) -> Bytes:
    return buffer.view(pages, -1).view(torch.uint8).numpy()


def _all_pages(pool: SglangObject, step: int, page_bytes: int) -> Bytes | None:
    """Extends the pool's views of its first pages to all. None if they are copies, or uneven."""
    first, *others = (pool.get_data_page(number * step, flat=False) for number in range(3))
    memory, width = first.untyped_storage(), first.element_size()
    distance, twice = (other.data_ptr() - first.data_ptr() for other in others)
    are_views = all(other.untyped_storage().data_ptr() == memory.data_ptr() for other in others)
    if not (are_views and 0 < 2 * distance == twice and first.nbytes == page_bytes):
        return None
    offset, strides = first.storage_offset() * width, [each * width for each in first.stride()]
    end = offset + width + sum((n - 1) * each for n, each in zip(first.shape, strides, strict=True))
    shape = (memory.nbytes() - end) // distance + 1, *first.shape, width
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy()
    return np.ndarray(shape, np.uint8, whole, offset, (distance, *strides, 1))


def copier_of(name: str, pool: SglangObject, step: int) -> Copier:
    """Raises ValueError for a pool that cannot hand its pages over as bytes."""
    if isinstance(pool, UnifiedPageEnvelopeHostPool):
        return _Shared(pool)
    if isinstance(pool, AsymmetricMHATokenToKVPoolHost):
        # SGLang gives no flat page of these. Ours is the keys, and then the values.
        halves = [_by_page(each, pool.page_num) for each in (pool.k_buffer, pool.v_buffer)]
        return _Strided(halves, pool.page_size)
    is_pinned, pool.pin_memory = getattr(pool, "pin_memory", False), False
    try:
        page = pool.get_dummy_flat_data_page()
    except NotImplementedError as error:
        raise ValueError(f"SGLang cannot give this model's {name} pages as bytes") from error
    finally:
        pool.pin_memory = is_pinned
    pages = _all_pages(pool, step, page.nbytes) if pool.size >= 3 * step else None
    return _OneByOne(pool, page) if pages is None else _Strided([pages], step)


def check_pools(host: HostPools) -> None:
    """Raises ValueError as `copier_of` does."""
    for entry in host.group.entries:
        copier_of(_name(entry.name), entry.host_pool, entry.host_pool.page_size)


def _name(pool_name: PoolName | str) -> str:
    return str(getattr(pool_name, "value", pool_name))


class Part(NamedTuple):
    """One of the host pools that a slot indexes."""

    name: str
    pool: SglangObject
    copier: Copier


class Pages:
    def __init__(self, host: HostPools, names: Mapping[int, PoolName], page: int) -> None:
        self.parts: dict[int, list[Part]] = {pool: [] for pool in names}
        self.hold_still = host.group.layout_lease
        """Host pools that share their memory move pages about, whoever has locked them."""
        self._page = page
        for pool, name in names.items():
            sidecars = (spec.pool_name for spec in host.sidecars if spec.indices_from_pool == name)
            for each in name, *sorted(sidecars):
                host_pool = host.group.get_entry(each).host_pool
                copier = copier_of(_name(each), host_pool, self.step(pool))
                self.parts[pool].append(Part(_name(each), host_pool, copier))

    def step(self, pool: int) -> int:
        return 1 if pool == STATE else self._page

    def size(self, runs: Iterable[Run]) -> int:
        return sum(
            _padded((end - start) // self.step(pool) * part.copier.page_bytes)
            for pool, start, end in runs
            for part in self.parts[pool]
        )

    def places(self, stored: StoredObject, data: Bytes) -> Iterator[tuple[Run, Part, Bytes, Bytes]]:
        """For each run and part, the object's bytes: a row for each page, and their padding."""
        offset = 0
        for run in stored.runs:
            count = (run.end - run.start) // self.step(run.pool)
            for part in self.parts[run.pool]:
                end = offset + count * part.copier.page_bytes
                if end > offset:
                    yield run, part, data[offset:end].reshape(count, -1), data[end : _padded(end)]
                offset = _padded(end)

    def describe(self) -> list[object]:
        """With `formats`, all that the meaning of those bytes depends on."""
        return [
            (
                pool,
                part.name,
                part.copier.page_bytes,
                part.pool.layout,
                [str(getattr(part.pool, name, None)) for name in ("dtype", "temporal_dtype")],
            )
            for pool, parts in self.parts.items()
            for part in parts
        ]

    def formats(self) -> list[str | None]:
        """SGLang tags a pool whose pages have a byte order of their own."""
        return [part.pool.storage_format_tag for parts in self.parts.values() for part in parts]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class Lease:
    """A worker's right to some host slots. The scheduler can end it at any moment, and then waits
    for the copy of one block, or one state, at the most.
    """

    def __init__(self, pages: Pages, slots: Mapping[int, tuple[int, Tensor]]) -> None:
        """`slots` gives each pool's first position, and the slots from there on."""
        self.pages = pages
        self._starts = {pool: start for pool, (start, _) in slots.items()}
        # Host slots are in host memory.
        self._slots = {pool: each.numpy()[:: pages.step(pool)] for pool, (_, each) in slots.items()}
        self._copies: dict[str, Bytes] | None = None
        self._is_over = False
        self._lock = threading.Lock()

    def end(self) -> None:
        self._is_over = True
        with self._lock:
            self._copies = None

    def size(self) -> int:
        return sum(len(slots) * part.copier.page_bytes for slots, part in self._parts())

    def _parts(self) -> Iterator[tuple[Slots, Part]]:
        for pool, slots in self._slots.items():
            yield from ((slots, part) for part in self.pages.parts[pool] if part.copier.page_bytes)

    def move_out(self) -> None:
        """Go on from a copy, so that the slots can be freed."""
        with self._lock, self.pages.hold_still():
            self._copies = {}
            for slots, part in self._parts():
                self._copies[part.name] = np.empty((len(slots), part.copier.page_bytes), np.uint8)
                part.copier.read(slots, self._copies[part.name])

    def pack(self, stored: StoredObject, data: Bytes) -> None:
        for run, part, rows, padding in self.pages.places(stored, data):
            padding[:] = 0
            first = self._page_at(run)
            pages = slice(first, first + len(rows))
            with self._lock, self.pages.hold_still():
                if self._is_over:
                    raise CancelledError
                if self._copies is None:
                    part.copier.read(self._slots[run.pool][pages], rows)
                else:
                    rows[:] = self._copies[part.name][pages]

    def unpack(self, stored: StoredObject, data: Bytes) -> None:
        """A block may begin before the slots do."""
        for run, part, rows, _ in self.pages.places(stored, data):
            if run.pool in self._slots and (end := (first := self._page_at(run)) + len(rows)) > 0:
                slots = self._slots[run.pool][max(first, 0) : end]
                with self._lock, self.pages.hold_still():
                    if self._is_over:
                        raise CancelledError
                    part.copier.write(slots, rows[max(-first, 0) :])

    def _page_at(self, run: Run) -> int:
        return (run.start - self._starts[run.pool]) // self.pages.step(run.pool)
