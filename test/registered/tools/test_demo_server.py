"""`unified-cache demo` on a real server."""

import os
import re
import signal
import sys
import tempfile
import time

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import UNIFIED_CACHE, job
from unified_cache.tools.client import Client

register_cpu_ci(est_time=30, suite="server")


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket's name
        yield folder


def test_it_plays_checks_and_serves_until_ctrl_c(scratch):
    with job(*UNIFIED_CACHE, "demo", "--serve", env={**os.environ, "TMPDIR": scratch}) as demo:
        assert "unified-cache" in demo.read_until("Cache:")
        demo.read_until("Playing conversations: 160/160")
        hit_rate, seen_before = map(float, re.findall(r"([\d.]+)%", demo.read_until("Hit rate:")))
        assert 20 < hit_rate < seen_before
        assert "PASS, 160 of 160" in demo.read_until("Exactness:")

        client = Client(demo.read_until("Serving:").split()[1])
        prompt = list(range(300, 400))
        assert client.generate(prompt, 1).cached_tokens == 0
        assert client.generate(prompt, 1).cached_tokens > 0

        assert demo.signal(signal.SIGINT) == (0, [])
    assert "Traceback" not in demo.output
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_leaves_nothing(number, scratch):
    with job(*UNIFIED_CACHE, "demo", env={**os.environ, "TMPDIR": scratch}) as demo:
        demo.read_until("Starting SGLang")
        while not any(process.num_threads() > 1 for process in demo.descendants()):
            assert demo.process.poll() is None
            time.sleep(0.05)
        assert demo.signal(number) == (128 + number, [])
    assert "Traceback" not in demo.output
    assert os.listdir(scratch) == []


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
