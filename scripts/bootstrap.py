"""Set up the checkout's virtual environment with nothing but the standard library."""

from __future__ import annotations

import ast
import hashlib
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The SGLang releases that the tests run on. The first is installed in full. Each later one is
# laid over it, because its GPU-only pins do not resolve everywhere.
TESTED_SGLANG: tuple[str, ...] = tuple(
    runpy.run_path(str(ROOT / "unified_cache" / "releases" / "__init__.py"))["TESTED"]
)
# What the later releases import that the first does not bring.
OVERLAY_PACKAGES = ("blake3", "meteorjson")

VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
# Marks the folder as ours. It is empty while a set-up is under way.
STATE = VENV / "set-up.json"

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


def prepare(sglang: str) -> dict[str, str]:
    """Set up what is missing, and return the variables that run PYTHON with that SGLang."""
    _check_machine()
    env = dict(os.environ, VIRTUAL_ENV=str(VENV))
    env["PATH"] = os.pathsep.join([str(VENV / "bin"), env.get("PATH", os.defpath)])
    env.pop("PYTHONPATH", None)  # it could hold another SGLang
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every server process compiles torch anew
    try:
        with _one_at_a_time():
            _ensure_venv(env)
            if sglang != TESTED_SGLANG[0]:
                env["PYTHONPATH"] = str(_ensure_overlay(sglang, env))
    except KeyboardInterrupt:
        _say("Interrupted. Run the same command to finish the set-up.")
        sys.exit(130)
    return env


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


def _ensure_venv(env: Mapping[str, str]) -> None:
    wanted = {
        "checkout": str(ROOT),
        "sglang": TESTED_SGLANG[0],
        "pyproject": hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest(),
    }
    finished = STATE.exists() and STATE.stat().st_size > 0 and Path(PYTHON).exists()
    found = json.loads(STATE.read_text()) if finished else {}
    if found == wanted:
        return
    if found.get("checkout") != wanted["checkout"]:
        # A half-installed package can look whole, and a moved environment points at its old place.
        _create_venv(env)
    STATE.write_text("")
    _say(f"Installing SGLang {TESTED_SGLANG[0]} and this package (10 GB the first time)")
    _uv_install([f"sglang=={TESTED_SGLANG[0]}", "--editable", ".[test]"], env)
    site_packages = next(VENV.glob("lib/python*/site-packages"))
    # Lets a test file that is run by itself import test/support and scripts.
    (site_packages / "unified_cache_tests.pth").write_text(f"{ROOT}\n{ROOT}/test\n")
    _byte_compile(site_packages, env)
    STATE.write_text(json.dumps(wanted))


def _create_venv(env: Mapping[str, str]) -> None:
    VENV.mkdir(exist_ok=True)
    leftovers = [path for path in VENV.iterdir() if path != STATE]
    if leftovers and not STATE.exists():
        sys.exit(f"error: {VENV} was not made by this script. Move it away and run this again.")
    _say(f"Creating {VENV}")
    base_python = os.path.realpath(sys.executable)  # sys.executable may be among the leftovers
    STATE.write_text("")
    for path in leftovers:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    _run(
        [base_python, "-m", "venv", str(VENV)],
        env,
        "could not create a virtual environment. On Debian and Ubuntu, install python3-venv.",
    )
    _run(
        [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv>=0.13"],
        env,
        "pip could not install uv. Check the network and pip's index and certificate settings.",
    )


def _ensure_overlay(version: str, env: Mapping[str, str]) -> Path:
    overlay = VENV / "overlays" / f"sglang-{version}"
    if not overlay.exists():
        _say(f"Installing SGLang {version} over it")
        partial = overlay.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        packages = [f"sglang=={version}", *OVERLAY_PACKAGES]
        _uv_install(["--no-deps", "--target", str(partial), *packages], env)
        _byte_compile(partial, env)
        partial.rename(overlay)
    return overlay


def _uv_install(arguments: Sequence[str], env: Mapping[str, str]) -> None:
    pip_config = subprocess.run(
        [PYTHON, "-m", "pip", "config", "list"], env=env, capture_output=True, text=True
    ).stdout
    _run(
        [PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *arguments],
        {**uv_settings(pip_config, env), **env},
        "the installation failed; uv says why above. It needs the package index, 10 GB of disk"
        " and glibc 2.34 or newer. Run the same command to try again.",
    )


def _byte_compile(packages: Path, env: Mapping[str, str]) -> None:
    """Compile on all cores what each of a server's processes would otherwise compile alone."""
    _say("Byte-compiling SGLang")
    command = [PYTHON, "-W", "ignore", "-m", "compileall", "-qq", "-j0", f"{packages}/sglang/srt"]
    subprocess.run(command, env=env, check=False)  # a file that it skips compiles on import


def _run(command: Sequence[str], env: Mapping[str, str], failure: str) -> None:
    if subprocess.run(command, cwd=ROOT, env=env, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"error: {failure}")


def _say(message: str) -> None:
    print(f"[set-up] {message}", file=sys.stderr, flush=True)
