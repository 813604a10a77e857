"""Set up the checkout's virtual environments with nothing but the standard library.

`.venv` has the first tested release of SGLang, with all its dependencies. Any other release is
either laid over those, which takes seconds, or gets its own in `.venv-sglang-VERSION`.
"""

from __future__ import annotations

import ast
import hashlib
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]

TESTED_SGLANG: tuple[str, ...] = tuple(
    runpy.run_path(str(ROOT / "unified_cache" / "releases" / "__init__.py"))["TESTED"]
)
# What the later tested releases import that the first does not bring.
OVERLAY_PACKAGES = ("blake3", "meteorjson")
# What a later release is installed without. They do not resolve everywhere, and no test on a CPU
# needs them.
LEFT_OUT = (
    "nccl-extensions",
    "sgl-deep-ep",
    "sgl-deep-gemm",
    "sgl-deepseek-recipe",
    "sgl-fa3",
    "sgl-flash-mla",
    "sglang-kernel",
    "tml-renderers",
)
# Without a release's own versions of these, there is no point in an environment of its own.
ESSENTIAL = ("torch", "transformers")

VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
# This file marks an environment as ours. It is empty while a set-up is under way.
STATE = "set-up.json"
_THIS_PACKAGE = ("--editable", ".[test]")

# Each pip option, the uv variable for it, and the other uv variables that also overrule it.
UV_FOR_PIP = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
    "trusted-host": ("UV_INSECURE_HOST",),
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("ALL_PROXY", "all_proxy"),
    "timeout": ("UV_HTTP_TIMEOUT",),
}


def prepare(sglang: str, *, own_dependencies: bool = False) -> dict[str, str]:
    """Set up what is missing, and return the variables that run `python_of` them on that SGLang."""
    _check_machine()
    apart = own_dependencies and sglang != TESTED_SGLANG[0]
    env = _variables(ROOT / f".venv-sglang-{sglang}" if apart else VENV)
    try:
        with _one_at_a_time():
            if apart:
                _ensure_venv(sglang, _install_what_can_be, env)
            else:
                _ensure_venv(TESTED_SGLANG[0], _install_in_full, env)
                if sglang != TESTED_SGLANG[0]:
                    env["PYTHONPATH"] = str(_ensure_overlay(sglang, env))
    except KeyboardInterrupt:
        _say("Interrupted. Run the same command to finish the set-up.")
        sys.exit(130)
    return env


def python_of(env: Mapping[str, str]) -> str:
    return str(_venv(env) / "bin" / "python")


def site_packages(env: Mapping[str, str]) -> Path:
    return next(_venv(env).glob("lib/python*/site-packages"))


def uninstallable(env: Mapping[str, str]) -> list[str]:
    """The requirements of SGLang that this environment lacks, besides those in LEFT_OUT."""
    return json.loads((_venv(env) / STATE).read_text())["uninstallable"]


def newest_sglang() -> str:
    """The newest release on the package index, not counting pre-releases."""
    _check_machine()
    with TemporaryDirectory() as folder:
        env = _variables(Path(folder))
        _create_venv(env)  # for its pip, which this Python may lack
        ask = [python_of(env), "-m", "pip", "index", "versions", "--ignore-requires-python"]
        answer = subprocess.run([*ask, "sglang"], env=env, capture_output=True, text=True)
    if found := re.match(r"sglang \((.+)\)", answer.stdout):
        return found[1]
    sys.exit(f"{answer.stderr}error: pip could not list SGLang's releases; it says why above.")


def uv_settings(pip_config: str, env: Mapping[str, str]) -> dict[str, str]:
    """Turn the output of `pip config list` into the uv variables that env does not set."""
    listed = dict(line.split("=", 1) for line in pip_config.splitlines() if "=" in line)
    pip = {
        key.removeprefix(section).replace("default-timeout", "timeout"): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # pip lets the later ones win
        for key, value in listed.items()
        if key.startswith(section)
    }
    if "find-links" in pip:
        pip["find-links"] = ",".join(pip["find-links"].split())
    if "timeout" in pip:
        pip["timeout"] = str(round(float(pip["timeout"])))
    settings = {
        names[0]: pip[option] if option.endswith("cert") else " ".join(pip[option].split())
        for option, names in UV_FOR_PIP.items()
        if pip.get(option) and not any(name in env for name in names)
    }
    if "UV_INDEX" in settings and "UV_INDEX_STRATEGY" not in env:
        settings["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip treats an extra index
    return settings


def _check_machine() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: this is Python {platform.python_version()}; use Python 3.11 or newer.")
    if platform.system() != "Linux":
        sys.exit(f"error: SGLang has no wheels for {platform.system()}; use Linux or WSL.")


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    import fcntl  # not on Windows, which _check_machine has to reach

    checkout = os.open(ROOT, os.O_RDONLY)
    try:
        try:
            fcntl.flock(checkout, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("Waiting for another set-up in this checkout")
            fcntl.flock(checkout, fcntl.LOCK_EX)
        yield
    finally:
        os.close(checkout)


def _variables(venv: Path) -> dict[str, str]:
    env = dict(os.environ, VIRTUAL_ENV=str(venv))
    env["PATH"] = os.pathsep.join([str(venv / "bin"), env.get("PATH", os.defpath)])
    env.pop("PYTHONPATH", None)  # it could hold another SGLang
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every server process compiles torch anew
    return env


def _venv(env: Mapping[str, str]) -> Path:
    return Path(env["VIRTUAL_ENV"])


def _ensure_venv(
    sglang: str, fill: Callable[[str, Mapping[str, str]], list[str]], env: Mapping[str, str]
) -> None:
    """`fill` installs the packages, and returns the requirements that it could not meet."""
    state = _venv(env) / STATE
    wanted = {
        "checkout": str(ROOT),
        "sglang": sglang,
        "pyproject": hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest(),
    }
    finished = state.exists() and state.stat().st_size > 0 and Path(python_of(env)).exists()
    found = json.loads(state.read_text()) if finished else {}
    if wanted.items() <= found.items():
        return
    if found.get("checkout") != wanted["checkout"]:
        # A half-installed package can look whole, and a moved environment points at its old place.
        _say(f"Creating {_venv(env)}")
        _create_venv(env)
        _run(
            [
                python_of(env),
                "-m",
                "pip",
                "install",
                "-q",
                "--disable-pip-version-check",
                "uv>=0.13",
            ],
            env,
            "pip could not install uv. Check the network and pip's index and certificate settings.",
        )
    state.write_text("")
    _say(f"Installing SGLang {sglang} and this package (10 GB the first time)")
    unmet = fill(sglang, env)
    # Lets a test file that is run by itself import test/support and scripts.
    (site_packages(env) / "unified_cache_tests.pth").write_text(f"{ROOT}\n{ROOT}/test\n")
    _byte_compile(site_packages(env), env)
    state.write_text(json.dumps({**wanted, "uninstallable": unmet}))


def _create_venv(env: Mapping[str, str]) -> None:
    venv, state = _venv(env), _venv(env) / STATE
    venv.mkdir(exist_ok=True)
    leftovers = [path for path in venv.iterdir() if path != state]
    if leftovers and not state.exists():
        sys.exit(f"error: {venv} was not made by this script. Move it away and run this again.")
    base_python = os.path.realpath(sys.executable)  # sys.executable may be among the leftovers
    state.write_text("")
    for path in leftovers:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    _run(
        [base_python, "-m", "venv", str(venv)],
        env,
        "could not create a virtual environment. On Debian and Ubuntu, install python3-venv.",
    )


def _install_in_full(sglang: str, env: Mapping[str, str]) -> list[str]:
    install([f"sglang=={sglang}", *_THIS_PACKAGE], env)
    return []


def _install_what_can_be(sglang: str, env: Mapping[str, str]) -> list[str]:
    """Install SGLang and its requirements, less LEFT_OUT, and return those that uv refuses.

    A list that uv refuses is tried again in halves, until each culprit stands alone.
    """
    install(["--no-deps", f"sglang=={sglang}"], env)
    (package,) = metadata.distributions(name="sglang", path=[str(site_packages(env))])
    required = [line for line in package.requires or () if not re.search(r"\bextra *==", line)]
    accepted = [line for line in required if re.split(r"[^\w.-]", line)[0].lower() in ESSENTIAL]
    with NamedTemporaryFile("w", suffix=".txt") as excluded:
        print("sglang", *LEFT_OUT, sep="\n", file=excluded, flush=True)
        ours = ["--excludes", excluded.name, *_THIS_PACKAGE]

        def refused(requirements: list[str]) -> list[str]:
            if _uv_install([*ours, *accepted, *requirements], env):
                accepted.extend(requirements)
                return []
            if (half := len(requirements) // 2) == 0:
                _say(f"Going on without {requirements[0]}")
                return requirements
            return refused(requirements[:half]) + refused(requirements[half:])

        # If even this fails, no one requirement is at fault, and the search would blame them all.
        install([*ours, *accepted], env)
        return refused([line for line in required if line not in accepted])


def _ensure_overlay(version: str, env: Mapping[str, str]) -> Path:
    overlay = VENV / "overlays" / f"sglang-{version}"
    if not overlay.exists():
        _say(f"Installing SGLang {version} over it")
        partial = overlay.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        packages = [f"sglang=={version}", *OVERLAY_PACKAGES]
        install(["--no-deps", "--target", str(partial), *packages], env)
        _byte_compile(partial, env)
        partial.rename(overlay)
    return overlay


def install(arguments: Sequence[str], env: Mapping[str, str]) -> None:
    if not _uv_install(arguments, env):
        sys.exit(
            "error: the installation failed; uv says why above. It needs the package index, 10 GB"
            " of disk and glibc 2.34 or newer. Run the same command to try again."
        )


def _uv_install(arguments: Sequence[str], env: Mapping[str, str]) -> bool:
    python = python_of(env)
    pip_config = subprocess.run(
        [python, "-m", "pip", "config", "list"], env=env, capture_output=True, text=True
    ).stdout
    command = [python, "-m", "uv", "pip", "install", "--python", python, *arguments]
    return _succeeds(command, {**uv_settings(pip_config, env), **env})


def _byte_compile(packages: Path, env: Mapping[str, str]) -> None:
    """Compile on all cores what each of a server's processes would otherwise compile alone."""
    _say("Byte-compiling SGLang")
    command = ["-W", "ignore", "-m", "compileall", "-qq", "-j0", f"{packages}/sglang/srt"]
    _succeeds([python_of(env), *command], env)  # a file that it skips compiles on import


def _run(command: Sequence[str], env: Mapping[str, str], failure: str) -> None:
    if not _succeeds(command, env):
        sys.exit(f"error: {failure}")


def _succeeds(command: Sequence[str], env: Mapping[str, str]) -> bool:
    return subprocess.run(command, cwd=ROOT, env=env, stdout=sys.stderr).returncode == 0


def _say(message: str) -> None:
    print(f"[set-up] {message}", file=sys.stderr, flush=True)
