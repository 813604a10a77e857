"""Every experiment runs and fills its table. The times themselves are not judged."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs.traces import conversations, write_trace

register_cpu_ci(est_time=20, suite="unit")

FULL, HYBRID = "trace full", "trace swa+mamba"


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts")
    from benchmark_cpu import main

    trace = write_trace(tmp_path, conversations(4, 3))
    common = ["--trace", str(trace), "output", "2", "--rounds", "1"]
    return lambda *flags: CliRunner().invoke(main, [*flags, *common], catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["ratios", "--case", HYBRID, "--enable-metrics"], [HYBRID]),
        (["busy", "--case", f"{FULL}, busy"], [f"{FULL}, busy"]),
        (["stalls", "--case", FULL], [FULL, FULL]),
        (["pauses", "--requests", "100"], ["full", "mamba"]),
        (["growth", "--leaves", "10", "20"], ["match", "evict FULL", "evict SWA", "evict mamba"]),
        (["memory", "--passes", "2"], [FULL, FULL, HYBRID, HYBRID]),
    ],
    ids=["ratios", "busy", "stalls", "pauses", "growth", "memory"],
)
def test_an_experiment_prints_its_table(benchmark, flags, names):
    lines = benchmark(*flags).output.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]
    assert [row[0] for row in rows] == names, lines
    assert all(float(row[-1].replace(",", "")) > 0 for row in rows)


@pytest.mark.parametrize("flag", ["--case", "--policy"])
def test_an_unknown_name_is_refused(benchmark, flag):
    result = benchmark("stalls", flag, "nonesuch")
    assert result.exit_code == 2
    assert "nonesuch" in result.output


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
