"""The report on SGLang's newest release, with made-up tests in place of its three files."""

import os
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import script

register_cpu_ci(est_time=5, suite="unit")
pytestmark = pytest.mark.without_sglang

newest = script("runner.newest")

OPTED_IN = """
import os
def test_it(): assert os.environ["UNIFIED_CACHE_ALLOW_UNTESTED_SGLANG"] == "1"
"""
NO_SERVER = """
import pytest
@pytest.fixture
def server(): raise RuntimeError("no start: Pool.free is missing\\n\\nThe end of its log: ...")
@pytest.mark.parametrize("case", range(3))
def test_served(server, case): pass
def test_other(): pass
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The exit code and the job summary, given the source of each file."""
    env = {**os.environ, "VIRTUAL_ENV": sys.prefix, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.setattr(newest, "prepare", lambda *_, **__: env)
    monkeypatch.setattr(newest, "uninstallable", lambda _: ["new-kernel==2"])
    monkeypatch.setattr(newest, "find_test", tmp_path.joinpath)

    def check(*sources):
        for file, source in zip(newest.CHECKS.values(), sources, strict=True):
            (tmp_path / file).write_text(source)
        return newest.check("9.9", []), (tmp_path / "summary.md").read_text()

    return check


def test_its_files_exist():
    assert all(newest.find_test(file).is_file() for file in newest.CHECKS.values())


def test_a_requirement_that_is_missing_is_named_but_breaks_nothing(check):
    code, summary = check(OPTED_IN, OPTED_IN, OPTED_IN)
    assert code == 0
    assert summary.startswith("## SGLang 9.9, which is not a tested release: nothing broke\n")
    assert "- `new-kernel==2`" in summary


def test_each_cause_is_given_once(check):
    code, summary = check("from os import gone", OPTED_IN, NO_SERVER)
    assert code == 1
    assert ": broken (contract, bit-exact)\n" in summary
    assert "ImportError: cannot import name 'gone' from 'os'" in summary
    assert "1 passed, 3 failed" in summary
    assert summary.endswith(
        "`test_served[0]` and 2 more:\n\n    RuntimeError: no start: Pool.free is missing\n"
    )


def test_a_file_that_shows_nothing_does_not_pass(check):
    skips = "import pytest\ndef test_it(): pytest.skip()"
    code, summary = check(skips, "import os\nos._exit(7)", OPTED_IN)
    assert (code, "no test ran" in summary, "pytest exited with 7" in summary) == (1, True, True)


def test_a_failed_set_up_is_reported_too(check, monkeypatch, tmp_path):
    monkeypatch.setattr(newest, "prepare", lambda *_, **__: sys.exit("error: no wheel"))
    with pytest.raises(SystemExit, match="no wheel"):
        check("", "", "")
    assert "9.9: not installed\n\n    error: no wheel" in (tmp_path / "summary.md").read_text()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
