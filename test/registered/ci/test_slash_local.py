"""scripts/slash.py, in a checkout of made-up tests."""

import shutil
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, run
from support.slash import GOOD, NOT_A_REGISTERED_PATH, SHELL_SYNTAX, SOURCE

register_cpu_ci(est_time=8, suite="unit")
pytestmark = pytest.mark.without_sglang

RELEASES = "unified_cache/releases"
TESTS = f"""{SOURCE}
import pytest
open("imported", "w").close()

class TestIt:
    def test_right(self): pass
    def test_wrong(self): assert False
    def test_gpu(self): pytest.skip("no GPU")
"""


@pytest.fixture(autouse=True)
def _in_a_checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copytree(ROOT / RELEASES, tmp_path / RELEASES)  # the set-up reads their list
    for name in (GOOD, "test/test_outside.py", "test/registered_too/test_good.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(TESTS)
    (tmp_path / "test/registered/test_link.py").symlink_to("../test_outside.py")
    (tmp_path / "test/registered/linked").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def slash(*line):
    return run(sys.executable, "scripts/slash.py", "--no-setup", *line)


def test_the_reply_is_all_that_goes_to_standard_output(tmp_path):
    done = slash("/rerun-test", f"{GOOD}::TestIt.test_right")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "`/rerun-test` **passed** on this checkout.",
        "",
        "| Test | Runner | Result |",
        "|---|---|---|",
        f"| `{GOOD}::TestIt.test_right` | cpu | 1 passed |",
    ]
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("TestIt", "1 failed, 1 passed, 1 skipped (`no GPU`)"),
        ("TestIt.test_gpu", "1 skipped (`no GPU`)"),
        ("TestMissing", "no test ran; pytest exited with 4"),
    ],
)
def test_a_failure_a_skip_and_a_wrong_name_do_not_pass(name, result, monkeypatch):
    monkeypatch.setenv("SLASH_COMMAND", f"/rerun-test {GOOD}::{name}")  # as the workflow gives it
    done = slash()
    assert done.returncode == 1
    assert "**did not pass**" in done.stdout
    assert f"| {result} |" in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        *SHELL_SYNTAX,
        *NOT_A_REGISTERED_PATH,
        "test/registered/test_link.py",
        "test/registered/linked/test_outside.py",
        f"{GOOD} test/registered/test_none.py",
    ],
)
def test_shell_syntax_and_other_paths_run_nothing(arguments, tmp_path):
    done = slash(f"/rerun-test {arguments}")
    assert done.returncode == 2
    assert done.stdout.startswith("Nothing was run. ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scripts", "test", "unified_cache"]


def test_the_other_commands_need_github():
    assert "Only `/rerun-test" in slash("/rerun-failed-ci").stdout


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
