"""Runs the commands of docs/guide.md as they are written, from top to bottom."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.cpu.ports import free_port

register_cpu_ci(est_time=240, suite="nightly")

GUIDE = Path(__file__).parents[3] / "docs" / "guide.md"


@contextmanager
def terminal(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            yield shell
        finally:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGINT)


def run(script, folder):
    with terminal(script, folder) as shell:
        output = shell.communicate()[0]
    assert shell.returncode == 0, output
    return output


def until_serving(shell):
    output = ""
    while "Serving:" not in output:
        line = shell.stdout.readline()
        assert line, output
        output += line
    assert "PASS, 300 of 300" in output
    return output


def percentages(pattern, text):
    return [float(number) for number in re.search(pattern, " ".join(text.split())).groups()]


def test_the_guide_can_be_followed_without_a_gpu(tmp_path):
    page = GUIDE.read_text().replace("30000", str(free_port()))
    setup, check, serve, watch, plan, relaunch, verify = re.findall(r"```sh\n(.*?)```", page, re.S)

    assert "This launch line works" in run(setup + check, tmp_path)
    with terminal(setup + serve, tmp_path) as shell:
        before = until_serving(shell)
        metrics = run(watch, tmp_path)
    misses = {name: float(n) for name, n in re.findall(r'reason="(\w+)".*} (\S+)', metrics)}
    del misses["never_seen"]
    assert max(misses, key=misses.get) == "state_evicted"

    planned = run(setup + plan, tmp_path)
    printed = re.search(r"^python -m .*?[^\\]$", planned, re.M | re.S)[0]
    with terminal(relaunch.replace("PRINTED_LINE", printed), tmp_path) as shell:
        after = until_serving(shell)
        verified = run(verify, tmp_path)
    print(before, metrics, planned, after, verified)

    assert verified.splitlines()[-1] in page
    predicted = percentages(r"goes from ([\d.]+)% to ([\d.]+)%", planned)
    seen = [percentages(r"Hit rate: ([\d.]+)%", output)[0] for output in (before, after)]
    assert seen == pytest.approx(predicted, abs=3)
    assert seen[1] > seen[0] + 3


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
