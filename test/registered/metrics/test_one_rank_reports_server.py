"""Of two ranks that see the same requests, one counts them and one records them."""

import sys
import time

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.crowding import PAGED, SMALL_POOLS
from support.servers.operations import read_metrics
from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=80, suite="nightly")


def test_two_ranks_report_each_request_once(tmp_path):
    trace, prompt = tmp_path / "trace.jsonl", list(range(1, 71))
    flags = [*SMALL_POOLS, *PAGED, "--tp-size", 2, "--enable-metrics"]
    with CpuServer(ExactModel("MSF"), flags, env={"UNIFIED_CACHE_RECORD": str(trace)}) as server:
        hits = sum(Client(server.url).generate(prompt, 2).cached_tokens for _ in range(3))
        for _ in range(600):
            if trace.read_text().count("\n") == 3:
                break
            time.sleep(0.1)
        counts = read_metrics(server.url)
    assert counts["unified_cache_hit_tokens_total"] == hits > 0
    assert counts["unified_cache_miss_tokens_total"] == 3 * len(prompt) - hits
    assert list(tmp_path.iterdir()) == [trace]
    assert trace.read_text().count("\n") == 3


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
