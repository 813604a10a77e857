"""Which builds of SGLang start. The installed one plays each, under another number."""

import ast
import logging
import sys

import pytest
import sglang
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache, MatchPrefixParams
from sglang.srt.session.streaming_session import StreamingSession
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.engine import hooks
from unified_cache.engine.contract import revised
from unified_cache.releases import TESTED, cache_class, selection
from unified_cache.releases import module as module_of_release
from unified_cache.settings import StartupError

register_cpu_ci(est_time=15, suite="unit")

OPT_IN = "UNIFIED_CACHE_ALLOW_UNTESTED_SGLANG"
PACKAGE = selection.choose(sglang.__version__, TESTED)
INSTALLED = next(release for release, package in TESTED.items() if package == PACKAGE)
NIGHTLY = "0.5.24.dev1+g1a2b3c"


@pytest.fixture
def start(monkeypatch, caplog):
    """Serve two turns under a version number, and return the warnings that name it."""

    def start(version, opt_in=""):
        monkeypatch.setattr(sglang, "__version__", version)
        with (
            caplog.at_level(logging.WARNING),
            serving(policy=None, environment={OPT_IN: opt_in}) as server,
        ):
            assert server.serve(follow_up(server.serve(text(100)))).hit == 100
        return [message for message in caplog.messages if version in message]

    return start


def refusal(start, version, opt_in=""):
    with pytest.raises(StartupError, match="is not supported") as error:
        start(version, opt_in)
    assert version in str(error.value)
    assert f"Install SGLang {' or '.join(TESTED)}" in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("suffix", ["", "+cu129"])
def test_a_tested_release_runs_in_silence(start, suffix):
    assert start(INSTALLED + suffix) == []


@pytest.mark.parametrize(
    "version", ["0.5.23.post1", "0.5.24.dev12+gabc", "0.6.0", "1.0.0", "1.0.1rc1", "1.0.1.post1"]
)
def test_a_build_between_releases_runs_as_the_one_whose_calls_it_has(start, version):
    (warning,) = start(version)
    assert "untested" in warning
    assert f"uses in {INSTALLED}," in warning


@pytest.mark.parametrize("opt_in", ["", "0"])
@pytest.mark.parametrize("version", ["8.0.0.dev3+gabc", "8.0.0"])
def test_a_newer_release_is_refused(start, version, opt_in):
    assert f"set {OPT_IN}=1" in refusal(start, version, opt_in)


def test_the_operator_may_try_a_newer_release(start):
    (warning,) = start("9.0.0", "1")
    assert "untested" in warning


@pytest.mark.parametrize("version", ["0.5.22", "0.5.23rc1"])
def test_an_older_release_is_refused_whatever_the_variable(start, version):
    assert "older than 0.5.23" in refusal(start, version, "1")


def test_a_build_from_source_needs_the_opt_in_and_then_runs_as_its_contract_says(start):
    version = "0.0.0.dev1+gdce8b0606"
    assert f"no release number. To try it, set {OPT_IN}=1" in refusal(start, version)
    (warning,) = start(version, "1")
    assert f"uses in {INSTALLED}," in warning


def test_a_version_that_is_no_number(start):
    assert "not a version number" in refusal(start, "nightly", "1")


@pytest.mark.parametrize("version", [NIGHTLY, "9.1.0", "0.0.0.dev1"])
def test_a_missing_function_is_named(start, monkeypatch, version):
    monkeypatch.delattr(common, "RetractionBackup")
    assert "sglang.srt.mem_cache.common.RetractionBackup is missing" in refusal(start, version, "1")


def test_a_missing_target_of_a_hook_is_named(start, monkeypatch):
    monkeypatch.delattr("sglang.srt.managers.scheduler.Scheduler.init_model_worker")
    assert "Scheduler.init_model_worker is missing" in refusal(start, NIGHTLY)


def test_a_missing_module_is_named(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache.events", None)
    assert "sglang.srt.mem_cache.events is missing" in refusal(start, NIGHTLY)


def test_a_missing_field_is_named(start, monkeypatch):
    class Params:
        key: object
        req: object

    monkeypatch.setattr(f"{MatchPrefixParams.__module__}.MatchPrefixParams", Params)
    assert "MatchPrefixParams.cow_mamba is missing" in refusal(start, NIGHTLY)


@pytest.mark.parametrize(
    "changed",
    [
        lambda self, req, *, length: None,
        lambda self, req, *, up_to, reason: None,
        lambda self, batch, req=None, *, up_to: None,
    ],
    ids=["renamed", "newly required", "reordered"],
)
def test_a_changed_parameter_is_named(start, monkeypatch, changed):
    monkeypatch.setattr(StreamingSession, "try_checkpoint", changed)
    message = refusal(start, NIGHTLY)
    assert "StreamingSession.try_checkpoint takes (" in message
    assert "not (req, up_to=)" in message


def test_a_new_optional_parameter_of_sglangs_is_no_obstacle(start, monkeypatch):
    monkeypatch.setattr(StreamingSession, "try_checkpoint", lambda self, req, up_to, why=0: None)
    assert start("0.5.24.dev2")


def test_a_new_argument_for_the_cache_is_named(start, monkeypatch):
    monkeypatch.setattr(BasePrefixCache, "reset", lambda self, *, keep_host=False: None)
    assert "BasePrefixCache.reset takes (keep_host)" in refusal(start, NIGHTLY)


def test_a_new_abstract_method_is_named(start, monkeypatch):
    monkeypatch.setattr(cache_class(), "__abstractmethods__", frozenset({"compact"}))
    assert "BasePrefixCache.compact is required" in refusal(start, NIGHTLY)


def test_the_installed_release_meets_its_own_contract_and_no_other():
    assert selection.unmet(PACKAGE, TESTED) == []
    assert all(selection.unmet(other, TESTED) for other in set(TESTED.values()) - {PACKAGE})


def test_the_targets_of_the_optional_hooks_are_there_too():
    jobs = hooks.of_release(PACKAGE).values()
    assert [target for job in jobs for target in hooks.missing_targets(job)] == []


def serving_modules():
    """All that a server runs."""
    packages = ["engine", "sizing", "metrics", "host", "storage", "cache", "startup"]
    for package in *packages, f"releases/{PACKAGE}":
        yield from (ROOT / "unified_cache" / package).rglob("*.py")


def test_the_contract_lists_all_that_the_cache_imports_from_sglang():
    listed = set()
    for path, members in module_of_release("contract").USES.items():
        module, _, name = f"sglang.srt.{path}".partition(":")
        names = [name] if name else members.replace("(", " ").split()
        listed |= {module, *(f"{module}.{each}" for each in names)}
    imported = {
        f"{node.module}.{alias.name}"
        for path in serving_modules()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang.")
        for alias in node.names
    }
    assert imported
    assert sorted(imported - listed) == []


def test_a_new_release_states_only_how_it_differs():
    newest = selection.latest("unified_cache.replay.{}", "v9_0", {INSTALLED: PACKAGE, "9": "v9_0"})
    assert newest.__name__ == f"unified_cache.replay.{PACKAGE}"
    assert hooks.of_release("v9_0") == hooks.of_release(list(TESTED.values())[-1])
    before = {"a": "kept changed(x) gone", "b": "gone"}
    after = revised(
        before, new={"a": "changed(x, y=)", "c": "new"}, gone={"a": "gone", "b": "gone"}
    )
    assert after == {"a": "kept changed(x, y=)", "c": "new"}


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
