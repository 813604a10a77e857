"""The benchmark patches the cache from outside, so a change to the cache can break it."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.traces import conversations, write_trace

register_cpu_ci(est_time=20, suite="unit")


def test_every_behaviour_can_be_taken_out(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts")
    from benchmark_behaviours import BEHAVIOURS, main

    trace = write_trace(tmp_path, conversations(24, 3))
    flags = ["--trace", str(trace), "output", "0", "--cell", "swa+mamba", "900000", "default"]
    result = CliRunner().invoke(main, flags, catch_exceptions=False)

    rows = [line.strip("| ").split(" | ") for line in result.output.splitlines()[2:]]
    rates = {(name, policy): rate for policy, name, rate in rows}
    assert all("%" in rates[behaviour[:2]] for behaviour in BEHAVIOURS), result.output


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
