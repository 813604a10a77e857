"""How scripts/test.py shares work between its workers, on made-up tests."""

import os
import signal
import sys
from collections import Counter

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, job, script

register_cpu_ci(est_time=8, suite="unit")
pytestmark = pytest.mark.without_sglang

workers = script("runner.workers")

ENV = {**os.environ, "VIRTUAL_ENV": sys.prefix, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# Each test notes its name and its process. `meet` returns once that other test has started.
HEADER = """
import os, pathlib, time, pytest
HERE = pathlib.Path(__file__).parent

@pytest.fixture(autouse=True)
def note(request):
    with open(HERE / "ran", "a") as file:
        print(request.node.name, os.getpid(), file=file)

def meet(other):
    deadline = time.monotonic() + 60
    while f"test_{other} " not in (HERE / "ran").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.02)
"""


@pytest.fixture
def make_job(tmp_path):
    """A job with one file for each keyword, whose value is the body of the file's one test."""
    (tmp_path / "ran").touch()

    def make_job(*options, seconds=100, **bodies):
        files = {tmp_path / f"test_{name}.py": body for name, body in bodies.items()}
        for path, body in files.items():
            path.write_text(f"{HEADER}\ndef {path.stem}():\n    {body}\n")
        times = dict.fromkeys(map(str, files), seconds)
        return workers.Job("+".join(bodies), lambda: ENV, options, times)

    return make_job


@pytest.fixture
def ran(tmp_path):
    """Each test that has run, in order, with its process."""
    return lambda: [line[5:].split() for line in (tmp_path / "ran").read_text().splitlines()]


def test_a_free_worker_joins_a_job_and_every_file_runs_once(make_job, ran):
    long = make_job(a="meet('b')", b="meet('a')", c="pass", d="pass")
    assert workers.run([long, make_job(e="pass")], 2) == 0
    assert Counter(name for name, _ in ran()) == Counter("abcde")
    assert len({process for name, process in ran() if name != "e"}) == 2


def test_a_short_job_is_not_worth_a_second_import(make_job, capsys):
    assert workers.run([make_job(seconds=1, a="pass", b="pass")], 2) == 0
    assert capsys.readouterr().out.count("test session starts") == 1


def test_a_failure_is_named_and_the_other_jobs_still_run(make_job, ran, capsys):
    linter = workers.Job("linter", lambda: ENV, ["-c", "raise SystemExit(5)"])
    assert workers.run([linter, make_job(a="assert 0", b="pass"), make_job(c="pass")], 1) == 1
    assert [name for name, _ in ran()] == ["a", "b", "c"]
    summary = capsys.readouterr().out.partition("== Summary")[2]
    for part in ("FAILED  linter", "FAILED  a+b", "::test_a", "1 failed, 1 passed", "passed  c"):
        assert part in summary


@pytest.mark.parametrize("body", ["os.kill(os.getpid(), 9)", "def ("], ids=["killed", "no Python"])
def test_a_pytest_that_does_not_get_through_its_files_fails(make_job, body):
    assert workers.run([make_job(a=body, b="pass")], 1) == 1


def test_a_failure_counts_whichever_worker_meets_it(make_job):
    assert workers.run([make_job(a="meet('b')", b="meet('a'); assert 0")], 2) == 1


def test_a_failed_set_up_fails_its_job(make_job, capsys):
    broken = workers.Job("broken", lambda: sys.exit("error: no disk"), ["-c", "pass"])
    assert workers.run([broken, make_job(a="pass")], 1) == 1
    assert "FAILED  broken\n          error: no disk\npassed  a" in capsys.readouterr().out


def test_pytests_options_choose_and_stop(make_job, ran):
    assert workers.run([make_job("-k=test_b", a="pass"), make_job("-k=test_b", b="pass")], 2) == 0
    assert workers.run([make_job("-k=test_b", a="pass")], 1) == pytest.ExitCode.NO_TESTS_COLLECTED
    assert workers.run([make_job("-x", c="assert 0", d="pass")], 1) == 1
    assert [name for name, _ in ran()] == ["b", "c"]


def test_ctrl_c_waits_for_the_clean_up_and_starts_nothing_more(make_job, ran, tmp_path):
    body = (
        "try: print('begun'); time.sleep(60)\n    finally: time.sleep(0.3); open(HERE/'end', 'w')"
    )
    files = [dict(each.files) for each in (make_job(a=body), make_job(b="pass"))]
    program = (
        "import os, sys; from runner.workers import Job, run;"
        f"sys.exit(run([Job('', os.environ.copy, ['-s'], files) for files in {files}], 1))"
    )
    with job(sys.executable, "-c", program, cwd=ROOT / "scripts", env=ENV) as command:
        command.read_until("begun")
        assert command.signal(signal.SIGINT) == (130, [])
    assert (tmp_path / "end").exists()
    assert [name for name, _ in ran()] == ["a"]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
