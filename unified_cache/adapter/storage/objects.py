"""Reads and writes objects, each with a checksum over its name and its bytes.

A back end neither replaces nor deletes one key. So a damaged object stays, and its repair is the
next numbered copy.
"""

from collections.abc import Callable, Iterator

from torch import Tensor
from xxhash import xxh3_128

from unified_cache.adapter.storage.backend import Backend
from unified_cache.adapter.storage.metrics import StorageMetrics

_CHECKSUM_BYTES = 16
_MOST_COPIES = 32


class RefusedError(Exception):
    """The store would not take an object."""


class Objects:
    def __init__(self, backend: Backend, metrics: StorageMetrics) -> None:
        self.exists = backend.exists
        self._backend = backend
        self._metrics = metrics

    def read(self, name: str, size: int) -> Tensor | None:
        """Its bytes, until this thread's next call. None if there is no sound copy."""
        buffer, is_damaged = self._backend.buffer(_CHECKSUM_BYTES + size), False
        for key in _keys(name):
            if is_damaged and not self.exists(key):
                break
            if self._read_copy(name, key, buffer):
                return buffer[_CHECKSUM_BYTES:]
            if not (is_damaged or self.exists(key)):
                return None
            is_damaged = True
        self._metrics.error("damaged")
        return None

    def write(self, name: str, size: int, fill: Callable[[Tensor], None], verify: bool) -> None:
        """Unless it is there already. With `verify`, it must also be sound."""
        buffer = self._backend.buffer(_CHECKSUM_BYTES + size)
        for key in _keys(name):
            if not self.exists(key):
                fill(buffer[_CHECKSUM_BYTES:])
                buffer.numpy().data[:_CHECKSUM_BYTES] = _checksum(name, buffer)
                # Another server may have been writing the same.
                if not (self._backend.set(key, buffer) or self.exists(key)):
                    raise RefusedError("the store refuses writes. It may be full, or gone")
                self._metrics.moved("written", len(buffer))
                return
            if not verify or self._read_copy(name, key, buffer):
                return
        raise RefusedError(f"all {_MOST_COPIES} copies of an object are damaged")

    def _read_copy(self, name: str, key: str, buffer: Tensor) -> bool:
        checksum = buffer.numpy().data[:_CHECKSUM_BYTES]
        checksum[:] = bytes(_CHECKSUM_BYTES)  # or a read that brings nothing could pass
        try:
            if not self._backend.get(key, buffer):
                return False
        except (OSError, RuntimeError) as error:  # how some back ends tell of a wrong size
            if isinstance(error, ConnectionError | TimeoutError | NotImplementedError):
                raise
            return False
        self._metrics.moved("read", len(buffer))
        return checksum == _checksum(name, buffer)


def _keys(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{copy}" for copy in range(1, _MOST_COPIES))


def _checksum(name: str, buffer: Tensor) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(buffer.numpy().data[_CHECKSUM_BYTES:])
    return digest.digest()
