"""The bundle, on a Python that has nothing but an older torch and its Triton."""

import os
import sys
import tarfile

import pytest
import sglang
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of, script
from support.inputs.configs import write
from support.inputs.families import FAMILIES

register_cpu_ci(est_time=300, suite="nightly")


def test_the_demo_runs_from_a_bundle_with_only_torch_and_triton(tmp_path):
    archive, python = tmp_path / "bundle.tar.xz", tmp_path / "venv" / "bin" / "python"
    output_of(sys.executable, ROOT / "scripts/bundle.py", archive, "--sglang", sglang.__version__)
    assert archive.stat().st_size < 60 << 20
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    bootstrap = script("bootstrap")
    output_of(sys.executable, "-m", "venv", "--without-pip", python.parents[1])
    tools = bootstrap.prepare(bootstrap.TESTED_SGLANG[0])
    packages = bootstrap.site_packages({"VIRTUAL_ENV": str(python.parents[1])})
    bootstrap.install(["--target", str(packages), "torch==2.11.0"], tools)

    model = write(tmp_path / "model", FAMILIES["nemotron-3"])
    command = python, tmp_path / "bundle/run.py", "demo", "--shrink", "--model", model
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    report = output_of(*command, "--turns", "4", env=env, cwd=tmp_path)

    assert "PASS, 4 of 4" in report and "Hit rate:  0.0%" not in report


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
