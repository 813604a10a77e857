"""The port that a server is given stays free until it listens."""

import random
import socket
import sys
from urllib.parse import urlsplit

import pytest
from sglang.srt.server_args import ZMQ_TCP_PORT_DELTA
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.cpu import ports
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError

register_cpu_ci(est_time=2, suite="unit")

FIRST_EPHEMERAL = 32768
DP_ATTENTION_PORTS = 6


def default_port():
    return urlsplit(CpuServer(ExactModel()).url).port


def test_no_connection_can_take_the_default_port_or_those_derived_from_it():
    highest = max(default_port() for _ in range(200))
    assert highest + ZMQ_TCP_PORT_DELTA + DP_ATTENTION_PORTS < FIRST_EPHEMERAL


def test_the_seed_does_not_decide_the_port():
    chosen = set()
    for _ in range(5):
        random.seed(0)
        chosen.add(default_port())
    assert len(chosen) > 1


def test_ports_in_use_are_passed_over(monkeypatch):
    with socket.create_server((ports.HOST, 0)) as taken:
        busy, spare = [taken.getsockname()[1]] * 100, ports.free_port()
        monkeypatch.setattr(ports, "_CANDIDATES", [*busy[1:], spare])
        assert default_port() == spare

        monkeypatch.setattr(ports, "_CANDIDATES", busy)
        with pytest.raises(ServerError, match="in use"):
            default_port()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
