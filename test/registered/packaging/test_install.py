"""Installed outside the checkout, the demo runs."""

import json
import shutil
import sys
from importlib.metadata import distribution

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of, script
from support.installs import create_environment

register_cpu_ci(est_time=120, suite="nightly")

pytestmark = pytest.mark.skipif(
    distribution("sglang").version != script("bootstrap").TESTED_SGLANG[0],
    reason="only the first tested SGLang has all its dependencies, so pip would replace this one",
)


@pytest.fixture
def repository(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    copy = tmp_path / "repository"
    listed = output_of("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
    output_of(*git, "init")
    output_of(*git, "add", ".")
    output_of(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test")
    return copy


def wheel(repository):
    output_of(sys.executable, "-m", "build", repository)  # by way of the source distribution
    return next(repository.glob("dist/*.whl"))


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_beside_sglang_and_runs(source, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = tmp_path / "environment"
    create_environment(environment)
    python = environment / "bin/python"

    output_of(python, "-m", "pip", "install", "--report", "report.json", source(repository))
    entries = json.loads((tmp_path / "report.json").read_text())["install"]
    installed = {entry["metadata"]["name"] for entry in entries}
    assert "sglang-unified-cache" in installed
    assert not installed & {"sglang", "torch", "transformers"}

    shutil.rmtree(repository)
    location = output_of(python, "-c", "import unified_cache; print(unified_cache.__file__)")
    assert location.startswith(str(environment / "lib"))
    report = output_of(environment / "bin/unified-cache", "demo", "--turns", "40")
    assert "registered('unified-cache')" in report
    assert "PASS, 40 of 40" in report


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
