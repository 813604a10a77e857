"""Talks to one of SGLang's storage back ends. Every call here may block.

`Backend` stores opaque bytes. `Objects` adds a checksum over each object's name and bytes. A back
end neither replaces nor deletes one key, so a damaged object stays, and its repair is the next
numbered copy.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang.srt.mem_cache.storage import StorageBackendFactory
from torch import Tensor
from xxhash import xxh3_128

from unified_cache.metrics.storage import StorageMetrics
from unified_cache.storage.format import NAME_PREFIX

TESTED = "file", "mooncake"
_ONLY_PAGES = "it holds only whole pages of a host pool, with no room for a checksum"
_NO_DATA = "it is a stand-in that keeps no data"
_OWN_BUFFERS = "it copies only to memory that SGLang's host pools have given it"
UNUSABLE = {
    **dict.fromkeys(("aibrix", "eic", "hf3fs", "kvcr", "nixl", "tensorcast"), _ONLY_PAGES),
    **dict.fromkeys(("shm", "sim"), _NO_DATA),
    **dict.fromkeys(("mori", "simm"), _OWN_BUFFERS),
}
_IN_A_FOLDER = "file", "fast_file"
_DEFAULT_FOLDER = Path("/tmp/hicache")
# Mooncake's codes for an object that is too large, is not there, or is still being written.
_NO_SUCH_OBJECT = -600, -704, -703


class Client(Protocol):
    """SGLang's `HiCacheStorage`."""

    def exists(self, key: str, /) -> bool: ...

    def get(self, key: str, /, *where: object) -> object: ...

    def set(self, key: str, /, *what: object, **where: int) -> bool: ...

    def clear(self) -> bool | None: ...


@dataclass(frozen=True)
class Address:
    """All that SGLang needs to build a back end."""

    name: str
    config: HiCacheStorageConfig
    host_pool: object


def create_client(address: Address) -> Client:
    if address.name in _IN_A_FOLDER:
        _make_folder(address.config.extra_config)
    return StorageBackendFactory.create_backend(address.name, address.config, address.host_pool)


def _make_folder(extra_config: dict[str, Any]) -> None:
    """KV gives its prompts away, and SGLang would let every user read it. A folder that the
    operator has made and named keeps its permissions.
    """
    named = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get()
    named = named or extra_config.get("file_storage_path")
    Path(named or _DEFAULT_FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
    if named:
        return
    if _DEFAULT_FOLDER.lstat().st_uid != os.geteuid():
        raise ValueError(
            f"another user owns {_DEFAULT_FOLDER}, and could read or forge what is stored there."
            " Name a folder with --file-storage-path"
        )
    _DEFAULT_FOLDER.chmod(0o700)


class Backend:
    """Build it on the scheduler's thread."""

    def __init__(self, address: Address, device: str) -> None:
        self.client: Client | None = None
        self._address = address
        self._devices = torch.get_device_module(device)
        self._device = self._devices.current_device()
        self._connecting = threading.Lock()
        self._thread = threading.local()
        self._registered: list[Tensor] = []

    def connect(self) -> Client:
        """Raises ValueError, or the back end's own errors, until the store has been reached."""
        if not hasattr(self._thread, "buffer"):
            # A new thread's GPU is the first, and a client chooses its memory and network by GPU.
            self._devices.set_device(self._device)
            self._thread.buffer = None
        if self.client is None:
            with self._connecting:
                if self.client is None:
                    client = create_client(self._address)
                    if getattr(getattr(client, "config", None), "standalone_storage", False):
                        raise ValueError(f"standalone_storage is not supported: {_OWN_BUFFERS}")
                    if (close := getattr(client, "close", None)) is not None:
                        weakref.finalize(self, close).atexit = False
                    self.client = client
        return self.client

    def buffer(self, size: int) -> Tensor:
        """This thread's staging memory. The store touches no other, so however long a call takes,
        the slots that it is for can be freed.
        """
        client, buffer = self.connect(), self._thread.buffer
        if buffer is None or len(buffer) < size:
            # In powers of two, since a back end holds on to what has been registered with it.
            buffer = torch.empty(1 << size.bit_length(), dtype=torch.uint8, device="cpu")
            if (register := getattr(client, "register_buffer", None)) is not None:
                register(buffer)
                self._registered.append(buffer)
            self._thread.buffer = buffer
        return buffer[:size]

    def exists(self, key: str) -> bool:
        return bool(self.connect().exists(key))

    def get(self, key: str, buffer: Tensor) -> bool:
        client = self.connect()
        if self._registered:
            return bool(client.get(key, buffer.data_ptr(), len(buffer)))
        found = client.get(key, buffer)
        if isinstance(found, Tensor) and found is not buffer:
            buffer.copy_(found.view(torch.uint8).reshape(len(buffer)))
        return found is not None and found is not False

    def set(self, key: str, buffer: Tensor) -> bool:
        client = self.connect()
        if self._registered:
            return client.set(key, target_location=buffer.data_ptr(), target_sizes=len(buffer))
        return client.set(key, buffer.clone())  # it may keep the tensor

    def clear(self) -> bool:
        client = self.connect()
        if type(client).clear is HiCacheFile.clear:  # which removes every file in the folder
            _remove_our_files(client)
            return True
        return client.clear() is not False


def _remove_our_files(client: HiCacheFile) -> None:
    with os.scandir(client.file_path) as entries:
        for entry in entries:
            if entry.name.startswith(NAME_PREFIX) and entry.name.endswith(".bin"):
                with suppress(FileNotFoundError):  # the other ranks clear the same folder
                    os.remove(entry)
    client._evictor.clear()
    if client.metadata_cache is not None:
        client.metadata_cache.clear()


class Mooncake(Backend):
    """SGLang's class takes every error for an absent object, and its `clear` spares whatever has
    just been read. So these calls go to Mooncake's own client.
    """

    def exists(self, key: str) -> bool:
        return _checked(self._store().batch_is_exist([key])[0]) == 1

    def get(self, key: str, buffer: Tensor) -> bool:
        code = self._store().batch_get_into([key], [buffer.data_ptr()], [len(buffer)])[0]
        return code not in _NO_SUCH_OBJECT and _checked(code) == len(buffer)

    def clear(self) -> bool:
        _checked(self._store().remove_by_regex(f"^{NAME_PREFIX}.*", force=True))
        return True

    def _store(self) -> Any:
        client: Any = self.connect()
        return client.store


def _checked(code: int) -> int:
    if code < 0:
        raise ConnectionError(f"Mooncake has answered with the error {code}")
    return code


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
