"""scripts/bootstrap.py in a scratch checkout, with its installers recorded rather than run."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=1, suite="unit")
pytestmark = pytest.mark.without_sglang

REQUIRED = ["aiohttp", "new-kernel==2", "numpy", "torch==9", "torchaudio", "uvloop", "zstandard"]
OPTIONAL = 'ray; extra == "ray"'


def load(checkout):
    spec = importlib.util.spec_from_file_location("bootstrap", checkout / "scripts/bootstrap.py")
    bootstrap = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bootstrap)
    bootstrap.steps = []

    bootstrap.refused = set()

    def run(command, env, _):
        if "venv" in command:
            bootstrap.steps.append("create")
            venv = Path(env["VIRTUAL_ENV"])
            sglang = venv / "lib/python3/site-packages/sglang-9.9.dist-info"
            sglang.mkdir(parents=True)
            lines = ["Name: sglang", *(f"Requires-Dist: {line}" for line in [*REQUIRED, OPTIONAL])]
            (sglang / "METADATA").write_text("\n".join(lines))
            (venv / "bin").mkdir()
            (venv / "bin/python").touch()

    def install(arguments, _):
        if "--target" in arguments:
            Path(arguments[arguments.index("--target") + 1]).mkdir(parents=True)
        if "--excludes" in arguments:
            bootstrap.excluded = Path(arguments[1]).read_text().split()
        bootstrap.steps.append("overlay" if "--target" in arguments else "install")
        if succeeds := bootstrap.refused.isdisjoint(arguments):
            bootstrap.installed = set(arguments)
        return succeeds

    bootstrap._run, bootstrap._uv_install, bootstrap._byte_compile = run, install, lambda *_: None
    return bootstrap


@pytest.fixture
def bootstrap(tmp_path):
    for folder in ("scripts", "unified_cache/releases"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "checkout")
    return load(tmp_path / "checkout")


def steps(bootstrap, sglang=None):
    bootstrap.steps.clear()
    bootstrap.prepare(sglang or bootstrap.TESTED_SGLANG[0])
    return bootstrap.steps


def test_only_what_changed_is_set_up_again(bootstrap):
    assert steps(bootstrap) == ["create", "install"]
    assert steps(bootstrap) == []
    (bootstrap.ROOT / "pyproject.toml").write_text("# edited")
    assert steps(bootstrap) == ["install"]
    assert steps(bootstrap, "9.9") == ["overlay"]
    assert steps(bootstrap, "9.9") == []


def test_a_moved_checkout_starts_over(bootstrap, tmp_path):
    steps(bootstrap)
    assert steps(load(bootstrap.ROOT.rename(tmp_path / "moved"))) == ["create", "install"]


def test_an_interrupted_set_up_starts_over(bootstrap):
    def interrupt(*_):
        raise KeyboardInterrupt

    bootstrap._uv_install = interrupt
    with pytest.raises(SystemExit, match="130"):
        steps(bootstrap)
    assert steps(load(bootstrap.ROOT)) == ["create", "install"]


def test_someone_elses_environment_is_not_deleted(bootstrap):
    bootstrap.VENV.mkdir()
    (bootstrap.VENV / "pyvenv.cfg").touch()
    with pytest.raises(SystemExit, match="not made by this script"):
        steps(bootstrap)
    assert (bootstrap.VENV / "pyvenv.cfg").exists()


def test_only_the_chosen_sglang_is_on_the_path(bootstrap, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/another/sglang")
    assert "PYTHONPATH" not in bootstrap.prepare(bootstrap.TESTED_SGLANG[0])
    assert bootstrap.prepare("9.9")["PYTHONPATH"] == str(bootstrap.VENV / "overlays/sglang-9.9")


def test_a_later_release_can_have_an_environment_of_its_own(bootstrap):
    env = bootstrap.prepare("9.9", own_dependencies=True)
    assert bootstrap.python_of(env) == str(bootstrap.ROOT / ".venv-sglang-9.9/bin/python")
    assert not bootstrap.VENV.exists()
    assert bootstrap.installed & {*REQUIRED, OPTIONAL} == set(REQUIRED)
    assert "sglang-kernel" in bootstrap.excluded
    assert bootstrap.uninstallable(env) == []


def test_only_the_requirements_that_cannot_be_installed_are_left_out(bootstrap):
    bootstrap.refused = {"new-kernel==2", "torchaudio"}
    env = bootstrap.prepare("9.9", own_dependencies=True)
    assert bootstrap.uninstallable(env) == ["new-kernel==2", "torchaudio"]
    assert set(REQUIRED) - bootstrap.installed == bootstrap.refused


def test_a_release_is_never_tested_without_its_own_torch(bootstrap):
    bootstrap.refused = {"torch==9"}
    with pytest.raises(SystemExit, match="the installation failed"):
        bootstrap.prepare("9.9", own_dependencies=True)


def test_an_unsupported_system_is_named(bootstrap, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(SystemExit, match="Darwin; use Linux"):
        steps(bootstrap)


@pytest.mark.parametrize(
    ("pip_config", "env", "expected"),
    [
        ("", {}, {}),
        (":env:.index-url='b'\nglobal.index-url='a'", {}, {"UV_DEFAULT_INDEX": "b"}),
        ("global.index-url='a'", {"UV_INDEX_URL": "mine"}, {}),
        ("download.index-url='a'", {}, {}),
        (
            r"global.extra-index-url='\na\nb'",
            {},
            {"UV_INDEX": "a b", "UV_INDEX_STRATEGY": "unsafe-best-match"},
        ),
        ("install.find-links='a b'", {}, {"UV_FIND_LINKS": "a,b"}),
        (":env:.default-timeout='60.0'", {}, {"UV_HTTP_TIMEOUT": "60"}),
        ("global.cert='/my  certs/ca.pem'", {}, {"SSL_CERT_FILE": "/my  certs/ca.pem"}),
    ],
)
def test_uv_follows_pips_settings(bootstrap, pip_config, env, expected):
    assert bootstrap.uv_settings(pip_config, env) == expected


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
