"""The other ways in which `unified-cache demo` ends. Each takes a server of its own."""

import re
import signal
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import UNIFIED_CACHE, job, output_of, run

register_cpu_ci(est_time=250, suite="nightly")


def test_wrong_replies_exit_with_1():
    narrower_window = ("--json-model-override-args", '{"sliding_window": 31}')
    done = run(*UNIFIED_CACHE, "demo", "--serve", "--turns", "8", "--", *narrower_window)
    assert done.returncode == 1, done.stderr
    assert "FAIL, 8 of 8 replies differ" in done.stdout


def test_a_server_that_does_not_start_exits_with_2():
    done = run(*UNIFIED_CACHE, "demo", "--", "--no-such-flag")
    assert done.returncode == 2
    assert "--no-such-flag" in done.stderr


def test_ctrl_c_with_requests_in_flight_leaves_no_process():
    with job(*UNIFIED_CACHE, "demo", "--turns", "300") as demo:
        demo.read_until("Playing conversations")
        assert demo.signal(signal.SIGINT) == (130, [])
    assert "Traceback" not in demo.output


def test_with_storage_it_restarts_and_hits(tmp_path):
    report = output_of(*UNIFIED_CACHE, "demo", "--turns", "40", "--storage", tmp_path / "new")
    assert float(re.search(r"Restarted: ([\d.]+)% .* from storage", report)[1]) > 80
    assert report.count("PASS") == 2


def test_a_named_model_is_checked_against_cold_runs():
    model = "distilbert/distilgpt2"
    report = output_of(*UNIFIED_CACHE, "demo", "--model", model, "--turns", "6")
    assert "PASS, 6 of 6 replies match a run that misses the cache" in report
    assert " 0.0% of" not in report


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
