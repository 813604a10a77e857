"""Which files scripts/test.py runs on which release, and the guard on those that it runs once."""

import runpy
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, run, script

register_cpu_ci(est_time=3, suite="unit")

run_suite = script("run_suite")
FIRST, *LATER = script("bootstrap").TESTED_SGLANG
MARK = "pytestmark = pytest.mark.without_sglang\n"
FILES = {
    "test_a.py": ("unit", 1, ""),
    "test_b.py": ("unit", 9, ""),
    "test_pure.py": ("unit", 1, MARK),
    "test_server.py": ("server", 20, ""),
    run_suite.EXACTNESS_TEST: ("server", 50, ""),
    "test_soak.py": ("nightly", 99, ""),
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The jobs for a command line, over FILES. A job's variables say how it was set up."""
    for name, (suite, seconds, mark) in FILES.items():
        (tmp_path / name).write_text(
            f"register_cpu_ci(est_time={seconds}, suite={suite!r})\n{mark}"
            "if __name__ == '__main__':\n    print()\n"
        )
    bootstrap, site_packages = script("bootstrap"), run_suite.installed_sglang().parent
    monkeypatch.setattr(bootstrap, "prepare", lambda version, **how: {"sglang": version, **how})
    monkeypatch.setattr(bootstrap, "site_packages", lambda _: site_packages)
    command = runpy.run_path(str(ROOT / "scripts/test.py"))  # `test` is a standard module's name

    def plan(*arguments):
        options = command["parse"]([f"--root={tmp_path}", *arguments])
        return {job.title: job for job in command["plan"](options, [])}

    return plan


def names(jobs):
    return {title: [path.rpartition("/")[2] for path in job.files] for title, job in jobs.items()}


def test_by_default_every_release_runs_all_of_unit_that_needs_sglang(plan):
    unit, exactness = ["test_a.py", "test_b.py"], run_suite.EXACTNESS_TEST
    jobs = plan()
    assert names(jobs) == {
        f"SGLang {FIRST}": [exactness, "test_server.py", *unit],
        **{linter: [] for linter in ("ruff check", "ruff format", "mypy")},
        "no SGLang": ["test_pure.py"],
        **{f"SGLang {version}": [exactness, *unit] for version in LATER},
    }
    for version in LATER:
        assert jobs[f"SGLang {version}"].set_up() == {"sglang": version, "own_dependencies": False}


def test_at_night_each_release_has_its_own_dependencies(plan):
    jobs = plan("--suite=nightly", "--no-lint")
    assert names(jobs) == {f"SGLang {version}": ["test_soak.py"] for version in (FIRST, *LATER)}
    assert all(job.set_up()["own_dependencies"] for job in jobs.values())


@pytest.mark.parametrize(
    ("code", "passes"),
    [
        ("from sglang.test.ci.ci_register import register_cpu_ci", True),
        ("import sglang; sglang.__version__", False),
        ("try: import sglang.srt.environ\nexcept ImportError: pass", False),
    ],
)
def test_a_file_that_runs_once_cannot_reach_sglang(plan, code, passes):
    path = plan()["no SGLang"].set_up()["PYTHONPATH"]
    done = run(sys.executable, "-c", code, env={"PYTHONPATH": path})
    assert (done.returncode == 0, "Remove the mark" in done.stderr) == (passes, not passes)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
