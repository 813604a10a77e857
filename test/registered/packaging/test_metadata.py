"""pyproject.toml agrees with the source."""

import ast
import sys
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, packages_distributions, requires, version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=3, suite="unit")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {canonicalize_name(r.name): r for r in map(Requirement, PROJECT["dependencies"])}


def imported_modules():
    for path in (ROOT / "unified_cache").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module


def test_the_dependencies_are_what_the_source_imports():
    packages = {module.partition(".")[0] for module in imported_modules()}
    packages -= {*sys.stdlib_module_names, "unified_cache"}
    # It comes with torch, under other names on other GPUs, whose Triton ours would overwrite.
    packages.remove("triton")
    providers = packages_distributions()
    imported = {canonicalize_name(providers.get(name, [name])[0]) for name in packages}
    extra = {Requirement(line).name for line in PROJECT["optional-dependencies"]["timing"]}
    assert imported == {*REQUIRED, *extra}


def test_installing_would_move_nothing_in_the_tested_environment():
    for name, requirement in REQUIRED.items():
        assert requirement.specifier.contains(version(name), prereleases=True), requirement


def test_sglang_brings_every_dependency_as_the_dockerfile_assumes():
    brought, due = set(), {("sglang", "")}
    while due := due - brought:
        brought.add(entry := due.pop())
        with suppress(PackageNotFoundError):
            for needed in map(Requirement, requires(entry[0]) or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": entry[1]}):
                    due |= {(canonicalize_name(needed.name), each) for each in ("", *needed.extras)}
    assert set(REQUIRED) <= {name for name, _ in brought}


@pytest.mark.parametrize(
    "build", ["0.0.0.dev0", "0.5.23.dev4+g1a2b3c", "1.0.1rc1", "1.0.2.dev12+g1a2b3c", "2.0.0"]
)
def test_pip_would_replace_no_build_of_sglang(build):
    """This is how pip judges what is installed. Start-up says whether the cache can run on it."""
    assert REQUIRED["sglang"].specifier.contains(build, prereleases=True)


def test_the_package_imports_no_test_framework():
    packages = {module.partition(".")[0] for module in imported_modules()}
    assert "sglang" in packages
    assert not packages & {"unittest", "pytest", "hypothesis", "support", "scripts"}


def test_no_platform_is_declared():
    """With one, SGLang would skip our plugin for whoever selects another platform."""
    assert list(PROJECT["entry-points"]) == ["sglang.srt.plugins"]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
