"""One of SGLang's storage back ends, as a store of opaque bytes. Every call here may block."""

import threading
import weakref
from dataclasses import dataclass
from typing import Protocol

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage import StorageBackendFactory
from torch import Tensor

TESTED = "file", "mooncake"
_ONLY_PAGES = "it holds only whole pages of a host pool, with no room for a checksum"
_NO_DATA = "it is a stand-in that keeps no data"
_OWN_BUFFERS = "it copies only to memory that SGLang's host pools have given it"
UNUSABLE = {
    **dict.fromkeys(("aibrix", "eic", "hf3fs", "kvcr", "nixl", "tensorcast"), _ONLY_PAGES),
    **dict.fromkeys(("shm", "sim"), _NO_DATA),
    **dict.fromkeys(("mori", "simm"), _OWN_BUFFERS),
}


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
    return StorageBackendFactory.create_backend(address.name, address.config, address.host_pool)


class Backend:
    def __init__(self, address: Address) -> None:
        self.client: Client | None = None
        self._address = address
        self._connecting = threading.Lock()
        self._staging = threading.local()
        self._registered: list[Tensor] = []

    def connect(self) -> Client:
        """Raises ValueError, or the back end's own errors, until the store has been reached."""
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
        buffer = getattr(self._staging, "buffer", None)
        if buffer is None or len(buffer) < size:
            # In powers of two, since a back end holds on to what has been registered with it.
            buffer = torch.empty(1 << size.bit_length(), dtype=torch.uint8, device="cpu")
            if (register := getattr(self.connect(), "register_buffer", None)) is not None:
                register(buffer)
                self._registered.append(buffer)
            self._staging.buffer = buffer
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
        return self.connect().clear() is not False
