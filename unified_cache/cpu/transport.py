"""Carries KV from a prefill server to a decode server, where a GPU would use RDMA.

It stands in for Mooncake's engine alone, whose own TCP transport cannot be kept to loopback.
SGLang's handshake, queues and choice of pages run unchanged.
"""

import ctypes
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from types import ModuleType

from unified_cache.cpu.release import release
from unified_cache.engine import patching

_HOST = "127.0.0.1"
_HEADER = struct.Struct("<QQ")  # the address to write to, and how many bytes follow
_DONE = b"\x01"


class LoopbackEngine:
    """The calls that SGLang makes to `mooncake.engine.TransferEngine`. 0 means success."""

    def __init__(self) -> None:
        self._regions: dict[int, int] = {}
        self._listener = socket.create_server((_HOST, 0))

    def initialize(self, *_: object) -> int:
        threading.Thread(target=self._serve, daemon=True).start()
        return 0

    def get_rpc_port(self) -> int:
        return int(self._listener.getsockname()[1])

    def batch_register_memory(self, addresses: Sequence[int], lengths: Sequence[int]) -> int:
        self._regions = self._regions | dict(zip(addresses, lengths, strict=True))
        return 0

    def batch_unregister_memory(self, addresses: Sequence[int]) -> int:
        self._regions = {at: size for at, size in self._regions.items() if at not in addresses}
        return 0

    def batch_transfer_sync_write(
        self, peer: str, sources: Sequence[int], targets: Sequence[int], lengths: Sequence[int]
    ) -> int:
        host, _, port = peer.rpartition(":")
        if host != _HOST:
            return -1
        message = b"".join(
            _HEADER.pack(target, length) + ctypes.string_at(int(source), int(length))
            for source, target, length in zip(sources, targets, lengths, strict=True)
        )
        try:
            with socket.create_connection((_HOST, int(port))) as link:
                link.sendall(message)
                link.shutdown(socket.SHUT_WR)
                return 0 if link.recv(1) == _DONE else -1
        except OSError:
            return -1

    def send_probe(self, peer: str) -> int:
        return self.batch_transfer_sync_write(peer, [], [], [])

    def _serve(self) -> None:
        while True:
            link, _ = self._listener.accept()
            threading.Thread(target=self._receive, args=(link,), daemon=True).start()

    def _receive(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as stream:
            while len(header := stream.read(_HEADER.size)) == _HEADER.size:
                address, length = _HEADER.unpack(header)
                if not self._is_registered(address, length):
                    return
                data = stream.read(length)
                ctypes.memmove(address, data, len(data))
            link.sendall(_DONE)

    def _is_registered(self, address: int, length: int) -> bool:
        return any(at <= address <= at + size - length for at, size in self._regions.items())


def install() -> None:
    engine = ModuleType("mooncake.engine")
    engine.TransferEngine = LoopbackEngine  # type: ignore[attr-defined]
    sys.modules["mooncake.engine"] = engine
    # A prefill server would pin its page numbers, and may order its sends by CUDA events.
    sender = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender"
    patching.replace(f"{sender}.supports_host_tensor_indices", False)
    for target, value in release().transfer_stand_ins.items():
        patching.replace(target, value)
