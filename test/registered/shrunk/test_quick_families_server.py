"""The quickest shrunk families, for the merge gate. `test_families_server.py` has them all."""

import re
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import UNIFIED_CACHE, output_of
from support.inputs.configs import write
from support.inputs.families import FAMILIES
from support.servers import shrunk
from support.servers.planted import LOST_SIDECAR, SKIPPED_STATE, STALE_WINDOW
from support.servers.shrunk import HOST, TOLERANCE, serving

register_cpu_ci(est_time=90, suite="server")


def test_the_demo_serves_gpt_oss_on_a_launch_line(tmp_path):
    line = f"--model-path {write(tmp_path, FAMILIES['gpt-oss'])} --quantization mxfp4 --port 1"
    report = output_of(*UNIFIED_CACHE, "demo", "--shrink", "--turns", "14", "--", *line.split())
    assert re.search(r"Left out: +--port, --quantization\n", report)
    assert re.search(r"Memory: +shared\n", report)
    assert re.search(r"Eviction: +[1-9]", report)
    assert "PASS, 14 of 14 replies" in report


@pytest.mark.parametrize(
    ("family", "fault"),
    [("mimo", STALE_WINDOW), ("nemotron-3", SKIPPED_STATE), ("deepseek-v4", LOST_SIDECAR)],
)
def test_a_hit_from_the_store_is_right_unless_a_fault_is_planted(tmp_path, family, fault):
    with serving(family, tmp_path, HOST, store="file") as served:
        prompt = shrunk.store_a_prompt(served)
        assert shrunk.hit_twice(served, prompt) <= TOLERANCE
        with served.planted(fault):
            assert shrunk.hit_twice(served, prompt) > 10 * TOLERANCE


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
