"""A real Mooncake store. It listens on every address, so it runs only in a private network."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from support.servers.network import is_private

_MASTER = "127.0.0.1", 50051
ENVIRONMENT = {
    "MOONCAKE_MASTER": "{}:{}".format(*_MASTER),
    "MOONCAKE_PROTOCOL": "tcp",
    "MOONCAKE_TE_META_DATA_SERVER": "P2PHANDSHAKE",
    "MOONCAKE_LOCAL_HOSTNAME": "127.0.0.1",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "0",  # a server lends nothing, so objects outlive it
}
_LEND = f"""
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
master = {ENVIRONMENT["MOONCAKE_MASTER"]!r}
assert not store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[1]), 1 << 24, "tcp", "", master)
print("lending", flush=True)
sys.stdin.read()
"""


class Mooncake(ExitStack):
    """A master and a client that lends it memory. Closing kills both."""

    def __init__(self, size=1 << 28, log=None):
        super().__init__()
        self._size, self._log = size, log

    def __enter__(self):
        assert is_private(), "Mooncake would listen on this machine's network"
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        master = self._start([program])
        while not _listens():
            assert master.poll() is None, "Mooncake did not start. It needs Debian's libibverbs1."
            time.sleep(0.1)
        lender = self._start([sys.executable, "-c", _LEND, str(self._size)], stdout=subprocess.PIPE)
        assert any(line == b"lending\n" for line in lender.stdout), "no memory was lent"
        return self

    def _start(self, command, **pipes):
        pipes |= {"stdin": subprocess.PIPE, "stderr": self._log}
        process = self.enter_context(subprocess.Popen(command, **pipes))
        self.callback(process.kill)
        return process


def _listens():
    with socket.socket() as probe:
        return probe.connect_ex(_MASTER) == 0
