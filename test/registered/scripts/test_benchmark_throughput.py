"""The script that makes the README's headline plays every setting, and judges what it finds."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import configs
from support.inputs.traces import conversations, write_trace

register_cpu_ci(est_time=60, suite="nightly")

SCRIPT = Path(__file__).parents[3] / "scripts" / "benchmark_throughput.py"


def test_it_plays_only_what_its_file_lacks_and_fails_on_a_loss(tmp_path):
    config = transformers.Qwen3Config(num_hidden_layers=4, dtype="bfloat16")
    model = configs.save(tmp_path / "tiny", config, "Qwen3ForCausalLM")
    results, plot = tmp_path / "results.csv", tmp_path / "plot.png"
    command = [sys.executable, SCRIPT, write_trace(tmp_path, conversations(8, 4))]
    command += ["--line", "h200", "4", f"--model-path {model} --page-size 64", "1,2"]
    command += ["--seconds", "2", "--results", results, "--plot", plot]

    first = subprocess.run(command, capture_output=True, text=True)
    rows = list(csv.reader(results.read_text().splitlines()))
    assert first.returncode == 0, first.stderr
    assert len(rows) == 2 * 6
    for row in rows:  # stock refuses to share memory unless the model is a hybrid
        assert (float(row[3]) > 0) == ("--enable-unified-memory" not in row[2]), row
    assert first.stdout.count("| tiny |") == 2
    assert plot.read_bytes().startswith(b"\x89PNG")

    assert rows[6][:3] == ["tiny", "2.0", "unified-cache"]
    rows[6][3] = str(float(rows[0][3]) / 2)
    results.write_text("".join(",".join(row) + "\n" for row in rows))
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1
    assert "tiny at 2: 0.50 of its peak" in second.stderr and "of stock's" in second.stderr


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
