"""What CPU mode and its client refuse before any server starts."""

import socket
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.cpu import local_server
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.engine import patching
from unified_cache.tools.client import Client, ClientError

register_cpu_ci(est_time=2, suite="unit")


@pytest.fixture
def bound_socket():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield taken


@pytest.mark.parametrize("args", [["--host", "example"], ["--device=cuda"], ["--port", "1"]])
def test_flags_that_cpu_mode_sets_are_refused(args):
    with pytest.raises(ValueError, match=f"Remove {args[0].partition('=')[0]}"):
        CpuServer(ExactModel(), args)


def test_no_variable_takes_a_server_off_loopback(tmp_path):
    pasted = {"GLOO_SOCKET_IFNAME": "eth0", "SGLANG_HOST_IP": "0.0.0.0"}
    env = local_server._environment(tmp_path, None, pasted)
    assert [env[name] for name in pasted] == ["lo", "127.0.0.1"]


def test_flags_in_one_string_are_refused():
    with pytest.raises(TypeError, match="list of words"):
        CpuServer(ExactModel(), "--page-size 16")


def test_a_port_in_use_is_named(bound_socket):
    bound_socket.listen()
    port = bound_socket.getsockname()[1]
    with pytest.raises(ServerError, match=f"port {port}"):
        CpuServer(ExactModel(), port=port)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ServerError, match=tmp_path.name), CpuServer(tmp_path):
        pass


@pytest.mark.parametrize("target", ["json.moved_away", "json.moved_away.function"])
def test_a_kernel_with_nothing_to_replace_is_an_error(target):
    with pytest.raises(RuntimeError, match=f"lacks {target}"):
        patching.replace(target, None)


@pytest.mark.parametrize("url", ["", "127.0.0.1:30000", "ftp://127.0.0.1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="Bad server URL"):
        Client(url)


def test_a_server_that_is_down_is_reported(bound_socket):
    client = Client(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    with pytest.raises(ClientError, match="Check that the server is running"):
        client.generate([1], 1)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
