"""A network with only a loopback, for programs that listen on every address."""

import os
import socket
import subprocess
import sys
from functools import wraps

_INSIDE = "UNIFIED_CACHE_TEST_NETWORK"
PRIVATELY = (
    *("unshare", "--map-root-user", "--net", "env", f"{_INSIDE}=1"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "-"),
)
"""Put a command after these words."""


def is_private():
    has_ethernet = any(name.startswith("e") for _, name in socket.if_nameindex())
    return _INSIDE in os.environ and not has_ethernet


def in_private_network(test):
    """Run the test in a process of its own, in such a network."""

    @wraps(test)
    def run(*args, **kwargs):
        if _INSIDE in os.environ:
            assert is_private()
            return test(*args, **kwargs)
        pytest = sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "--tb=short"
        name = f"{test.__code__.co_filename}::{test.__name__}"
        done = subprocess.run(
            [*PRIVATELY, *pytest, "--disable-warnings", name], capture_output=True, text=True
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
        print(done.stdout)

    return run
