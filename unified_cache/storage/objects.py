"""Reads and writes objects in batches, with a checksum over each one's name and bytes.

A back end neither replaces nor deletes one key, so a damaged object stays, and its repair is the
next numbered copy.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, takewhile

from xxhash import xxh3_128

from unified_cache.metrics.storage import StorageMetrics
from unified_cache.storage.client import Backend
from unified_cache.storage.format import StoredObject
from unified_cache.storage.pages import Bytes, Lease, Pages

_CHECKSUM_BYTES = 16
_MOST_COPIES = 32
# A batch is staged, checked and copied. This much is still in the CPU's cache for each step.
_BATCH_BYTES = 8 << 20


class RefusedError(Exception):
    """The store would not take an object."""


class Objects:
    def __init__(self, backend: Backend, metrics: StorageMetrics) -> None:
        self._backend = backend
        self._metrics = metrics

    def batches(
        self, objects: Iterable[StoredObject], pages: Pages | None = None
    ) -> Iterator[list[StoredObject]]:
        """What one call to the store can take. Without `pages`, it only asks which exist."""
        batch: list[StoredObject] = []
        size = 0
        for stored in objects:
            batch.append(stored)
            size += 0 if pages is None else pages.size(stored.runs)
            if len(batch) == self._backend.most_at_once or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def exist(self, batch: Sequence[StoredObject]) -> list[bool]:
        return self._backend.exist([stored.name for stored in batch])

    def read(self, batch: Sequence[StoredObject], lease: Lease) -> int:
        """Unpack them in turn, up to one that has no sound copy, whose slots may then hold
        anything. Return how many.
        """
        buffers = self._buffers(batch, lease)
        arrived = self._get([stored.name for stored in batch], buffers)
        for count, (stored, buffer) in enumerate(zip(batch, buffers, strict=True)):
            if arrived[count]:
                lease.unpack(stored, buffer[_CHECKSUM_BYTES:])  # which warms it for the checksum
                if _is_sound(stored.name, buffer):
                    continue
            if not self._read_repair(stored.name, buffer):
                return count
            lease.unpack(stored, buffer[_CHECKSUM_BYTES:])
        return len(batch)

    def write(
        self,
        batch: Sequence[StoredObject],
        lease: Lease,
        is_doubted: Callable[[StoredObject], bool],
    ) -> None:
        """Those that are not there already. One that is doubted must also be sound."""
        due = {}
        buffers = self._buffers(batch, lease)
        for stored, buffer, exists in zip(batch, buffers, self.exist(batch), strict=True):
            key: str | None = None if exists else stored.name
            if exists and stored.runs and is_doubted(stored):
                key = self._key_for_repair(stored.name, buffer)
            if key is not None:
                lease.pack(stored, buffer[_CHECKSUM_BYTES:])
                buffer.data[:_CHECKSUM_BYTES] = _checksum(stored.name, buffer)
                due[key] = buffer
        if due:
            done = zip(due, self._backend.set(list(due), list(due.values())), strict=True)
            failed = [key for key, is_done in done if not is_done]
            # Another server may have been writing the same.
            if failed and not all(self._backend.exist(failed)):
                raise RefusedError("the store refuses writes. It may be full, or gone")
            self._metrics.moved("written", sum(map(len, due.values())))

    def _buffers(self, batch: Sequence[StoredObject], lease: Lease) -> list[Bytes]:
        sizes = [_CHECKSUM_BYTES + lease.pages.size(stored.runs) for stored in batch]
        return self._backend.buffers(sizes)

    def _get(self, keys: Sequence[str], buffers: Sequence[Bytes]) -> list[bool]:
        for buffer in buffers:
            buffer[:_CHECKSUM_BYTES] = 0  # or a read that brings nothing could pass
        arrived = self._backend.get(keys, buffers)
        self._metrics.moved("read", sum(map(len, compress(buffers, arrived))))
        return arrived

    def _read_copy(self, name: str, key: str, buffer: Bytes) -> bool:
        return self._get([key], [buffer])[0] and _is_sound(name, buffer)

    def _read_repair(self, name: str, buffer: Bytes) -> bool:
        """The first copy is damaged or missing."""
        if not self._exists(name):
            return False
        for key in takewhile(self._exists, _repairs(name)):
            if self._read_copy(name, key, buffer):
                return True
        self._metrics.error("damaged")
        return False

    def _key_for_repair(self, name: str, buffer: Bytes) -> str | None:
        """The first copy exists. None if that or another is sound."""
        if self._read_copy(name, name, buffer):
            return None
        for key in _repairs(name):
            if not self._exists(key):
                return key
            if self._read_copy(name, key, buffer):
                return None
        raise RefusedError(f"all {_MOST_COPIES} copies of an object are damaged")

    def _exists(self, key: str) -> bool:
        return self._backend.exist([key])[0]


def _repairs(name: str) -> Iterator[str]:
    return (f"{name}-{copy}" for copy in range(1, _MOST_COPIES))


def _is_sound(name: str, buffer: Bytes) -> bool:
    return buffer.data[:_CHECKSUM_BYTES] == _checksum(name, buffer)


def _checksum(name: str, buffer: Bytes) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(buffer.data[_CHECKSUM_BYTES:])
    return digest.digest()
