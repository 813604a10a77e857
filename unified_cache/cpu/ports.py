"""Finds a loopback port for a process that will listen on it some seconds later."""

import random
import socket

HOST = "127.0.0.1"

# Any connection may take a port in the ephemeral range, from 32768 up, and it holds the port for a
# minute after closing. With DP attention SGLang also binds ports about 240 above its own.
_CANDIDATES = range(12_000, 20_000)
_ATTEMPTS = 100


def check_free(port: int) -> None:
    """Raises OSError if the port is taken."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((HOST, port))


def free_port() -> int:
    # Not the global generator: two processes with one seed would choose the same port.
    for port in random.SystemRandom().sample(_CANDIDATES, _ATTEMPTS):
        try:
            check_free(port)
        except OSError as error:
            refusal = error
        else:
            return port
    raise refusal
