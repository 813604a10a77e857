"""Stores opaque bytes in one of SGLang's storage back ends. Every call here may block."""

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang.srt.mem_cache.storage import StorageBackendFactory
from torch import Tensor

from unified_cache.storage.format import NAME_PREFIX
from unified_cache.storage.pages import Bytes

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
_CACHE_LINE = 64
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

    most_at_once = 1
    """Objects. This interface has a call for each, and a job can stop between two batches."""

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

    def buffers(self, sizes: Sequence[int]) -> list[Bytes]:
        """Parts of this thread's staging memory. The store touches no other, so however long a
        call takes, the slots that it is for can be freed.
        """
        starts = list(accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0))
        client, buffer = self.connect(), self._thread.buffer
        if buffer is None or len(buffer) < starts[-1]:
            # In powers of two, since a back end holds on to what has been registered with it.
            # From numpy, which asks for huge pages.
            memory = torch.from_numpy(np.empty(1 << starts[-1].bit_length(), np.uint8))
            if (register := getattr(client, "register_buffer", None)) is not None:
                register(memory)
                self._registered.append(memory)
            self._thread.buffer = buffer = memory.numpy()
        return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def exist(self, keys: Sequence[str]) -> list[bool]:
        return [bool(self.connect().exists(key)) for key in keys]

    def get(self, keys: Sequence[str], buffers: Sequence[Bytes]) -> list[bool]:
        return list(map(self._get, keys, buffers))

    def set(self, keys: Sequence[str], buffers: Sequence[Bytes]) -> list[bool]:
        return list(map(self._set, keys, buffers))

    def _get(self, key: str, buffer: Bytes) -> bool:
        client, target = self.connect(), torch.from_numpy(buffer)
        try:
            if self._registered:
                return bool(client.get(key, target.data_ptr(), len(buffer)))
            found = client.get(key, target)
            if isinstance(found, Tensor) and found is not target:
                target.copy_(found.view(torch.uint8).reshape(len(buffer)))
        except (OSError, RuntimeError) as error:  # how some back ends tell of a wrong size
            if isinstance(error, ConnectionError | TimeoutError | NotImplementedError):
                raise
            return False
        return found is not None and found is not False

    def _set(self, key: str, buffer: Bytes) -> bool:
        client = self.connect()
        if self._registered:
            return client.set(key, target_location=buffer.ctypes.data, target_sizes=len(buffer))
        return client.set(key, torch.from_numpy(buffer.copy()))  # it may keep the tensor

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

    most_at_once = 128

    def exist(self, keys: Sequence[str]) -> list[bool]:
        return [_checked(code) == 1 for code in self._store().batch_is_exist(keys)]

    def get(self, keys: Sequence[str], buffers: Sequence[Bytes]) -> list[bool]:
        addresses, sizes = _extents(buffers)
        codes = zip(self._store().batch_get_into(keys, addresses, sizes), sizes, strict=True)
        return [code not in _NO_SUCH_OBJECT and _checked(code) == size for code, size in codes]

    def set(self, keys: Sequence[str], buffers: Sequence[Bytes]) -> list[bool]:
        return [code == 0 for code in self._store().batch_put_from(keys, *_extents(buffers))]

    def clear(self) -> bool:
        _checked(self._store().remove_by_regex(f"^{NAME_PREFIX}.*", force=True))
        return True

    def _store(self) -> Any:
        client: Any = self.connect()
        return client.store


def _extents(buffers: Sequence[Bytes]) -> tuple[list[int], list[int]]:
    return [buffer.ctypes.data for buffer in buffers], [len(buffer) for buffer in buffers]


def _checked(code: int) -> int:
    if code < 0:
        raise ConnectionError(f"Mooncake has answered with the error {code}")
    return code
