"""A real Mooncake store. It listens on every address, so it runs only in a private network."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import wraps
from importlib.util import find_spec
from pathlib import Path

_INSIDE = "UNIFIED_CACHE_TEST_NETWORK"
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
assert not store.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 28, 1 << 24, "tcp", "", master)
print("lending", flush=True)
sys.stdin.read()
"""


def in_private_network(test):
    """Run the test in a process of its own, which has only a loopback."""

    @wraps(test)
    def run(*args, **kwargs):
        if _INSIDE in os.environ:
            assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
            return test(*args, **kwargs)
        unshare = (
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && "$@"',
            "-",
        )
        pytest = sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--tb=short"
        done = subprocess.run(
            [
                *unshare,
                *pytest,
                "--disable-warnings",
                f"{test.__code__.co_filename}::{test.__name__}",
            ],
            env=os.environ | {_INSIDE: "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr

    return run


class Mooncake(ExitStack):
    """A master and a client that lends it memory. Closing kills both."""

    def __enter__(self):
        assert _INSIDE in os.environ, "Mooncake would listen on this machine's network"
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        master = self._start([program])
        while not _listens():
            assert master.poll() is None, "Mooncake did not start. It needs Debian's libibverbs1."
            time.sleep(0.1)
        lender = self._start([sys.executable, "-c", _LEND], stdout=subprocess.PIPE)
        assert any(line == b"lending\n" for line in lender.stdout), "no memory was lent"
        return self

    def _start(self, command, **pipes):
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, **pipes))
        self.callback(process.kill)
        return process


def _listens():
    with socket.socket() as probe:
        return probe.connect_ex(_MASTER) == 0
