"""Runs an SGLang server on loopback, for as long as a `with` block lasts."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from unified_cache.cpu.ports import HOST, check_free, free_port

MEMORY_VARIABLE = "UNIFIED_CACHE_CPU_MEMORY"
_PLATFORM = "unified_cache_cpu"
_READY = "The server is fired up"
_CRASHED = "hit an exception"
_START_TIMEOUT_SECONDS = 900
_POLL_SECONDS = 0.1
_LOG_TAIL_LINES = 30
_ERROR_LINE = re.compile(r"^(?:[\w.]*(?:Error|Exception|Exit)\b.*|.*: error: .*)$", re.MULTILINE)

_FIXED_FLAGS = ("--host", "--port", "--device", "--model-path", "--model")
_ON_OUR_PLATFORM = {
    "TORCHDYNAMO_DISABLE": "1",
    # Also stops SGLang from importing its hundreds of models before it needs one.
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "unified_cache.cpu.models",
    # The fast path rounds a prompt's logprobs differently from a decode step's.
    "SGLANG_ENABLE_FAST_INPUT_LOGPROBS": "0",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
}
_LARGEST_CONFIG = 32 << 20


class ServerError(RuntimeError):
    """The server did not start, or died."""


class Launch(NamedTuple):
    words: list[str]
    """A module to run and its arguments, less the server's address."""
    platform: str | None
    """The entry point of a platform for SGLang, or None for its own."""
    env: Mapping[str, str]


class LocalServer(ABC):
    """The port, the process, the wait for it and its log. A subclass says what to run."""

    def __init__(
        self,
        args: Iterable[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        memory: int | None = None,
    ) -> None:
        if isinstance(args, str):
            raise TypeError(f"args must be a list of words, such as {args.split()!r}.")
        self.args = [str(word) for word in args]
        for word in self.args:
            if (flag := word.partition("=")[0]) in _FIXED_FLAGS:
                raise ValueError(
                    f"Remove {flag}: this server chooses its own device, listens on {HOST}, "
                    "and takes the model and the port as options of its own."
                )
        if memory is not None and memory < 1:
            raise ValueError(f"memory is {memory}. Give a number of bytes, at least 1.")
        self.memory = memory
        self._env = {MEMORY_VARIABLE: str(memory or ""), **(env or {})}
        self._port = _choose_port(port)
        self.url = f"http://{HOST}:{self._port}"
        self._cleanup = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._log_path: Path | None = None
        self._log = ""

    def __enter__(self) -> Self:
        if self._process is not None:
            raise ServerError("This server is already running.")
        try:
            self._launch()
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def log(self) -> str:
        """Return what the server has written so far. Still works after it has stopped."""
        if self._log_path is not None:
            self._log = self._log_path.read_text(errors="replace")
        return self._log

    def wait(self) -> None:
        """Block until the server ends, and raise `ServerError` if it failed."""
        process = self._process
        if process is not None and process.wait() != 0 and self._process is not None:
            raise self.failure("The SGLang server died")

    def stop(self) -> None:
        """End every process of the server and remove its files. Safe to repeat."""
        process, self._process = self._process, None
        with self._cleanup:
            if process is not None:
                # The server holds nothing worth saving, and SGLang's graceful exit takes seconds.
                with process, suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            self.log()
            self._log_path = None

    @abstractmethod
    def _prepare(self, folder: Path) -> Launch:
        """`folder` is for the server's files, and is removed when it stops."""

    def _launch(self) -> None:
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cpu-mode-")))
        launch = self._prepare(folder)
        address = "--host", HOST, "--port", str(self._port)
        with (folder / "server.log").open("wb") as log:
            self._log_path = Path(log.name)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *launch.words, *address],
                env=_environment(folder, launch.platform, {**launch.env, **self._env}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _wait_until_ready(self) -> None:
        assert self._process is not None
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        # With no warm-up, SGLang may call itself ready before it listens.
        while _READY not in (log := self.log()) or not _listens(self._port):
            if self._process.poll() is not None or _CRASHED in log:
                raise self.failure("The SGLang server did not start")
            if time.monotonic() > deadline:
                raise self.failure(f"SGLang was not ready after {_START_TIMEOUT_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def failure(self, what: str) -> ServerError:
        """An error that says `what` happened, with the cause that the log gives."""
        log = self.log()
        # After a worker's crash, the other processes report only that it has gone.
        before, crashed, after = log.partition(_CRASHED)
        if crashed:
            log = before + crashed + re.split(r"\n\[\d{4}-", after)[0]
        errors = _ERROR_LINE.findall(log)
        cause = f": {errors[-1]}" if errors else "."
        tail = "\n".join(log.strip().splitlines()[-_LOG_TAIL_LINES:])
        return ServerError(f"{what}{cause}\n\nThe end of its log:\n{tail}")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _choose_port(wanted: int | None) -> int:
    try:
        port = wanted or free_port()
        check_free(port)
    except (OSError, OverflowError) as error:
        where = f"port {wanted}" if wanted else "a port chosen at random"
        raise ServerError(f"Cannot listen on {where} ({error}). Choose another.") from None
    return port


def read_config(model: str) -> dict[str, Any]:
    """The config.json of a folder or a Hugging Face name. It is sure to name an architecture."""
    try:
        if Path(model).is_dir():
            path = Path(model, "config.json")
        else:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        if path.stat().st_size > _LARGEST_CONFIG:
            raise ValueError(f"config.json is larger than {_LARGEST_CONFIG >> 20} MiB.")
        config = json.loads(path.read_bytes())
        if not (isinstance(names := config["architectures"], list) and str.isidentifier(names[0])):
            raise ValueError("'architectures' is not a list of class names.")
        return config
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise ServerError(
            f"Cannot read the architecture of model {model!r}. Give a Hugging Face name, or a "
            f"folder whose config.json lists 'architectures'.\n{type(error).__name__}: {error}"
        ) from error


def _declare_platform(folder: Path, platform: str) -> None:
    """Write a distribution that only this server sees.

    Declared by our real distribution, a platform would make SGLang skip the cache plugin for
    everyone who selects another one with SGLANG_PLATFORM.
    """
    info = folder / f"{_PLATFORM}-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLATFORM}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.platforms]\n{_PLATFORM} = {platform}\n")


def _environment(
    folder: Path, platform: str | None, overrides: Mapping[str, str]
) -> dict[str, str]:
    env = {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        # So that SGLang's socket files are removed with the folder.
        "TMPDIR": str(folder),
        # A disaggregated server imports Prometheus before SGLang sets this, and would lose metrics.
        "PROMETHEUS_MULTIPROC_DIR": str(folder),
        **({**_ON_OUR_PLATFORM, "SGLANG_PLATFORM": _PLATFORM} if platform else {}),
        **overrides,
        # torch's rendezvous, gloo and NCCL stay on loopback, whatever a pasted line says.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
        "SGLANG_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if platform:
        _declare_platform(folder / "site", platform)
        paths = env.get("PYTHONPATH"), f"{folder}/site"
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # SGLang calls its own HTTP API while it starts.
    env["no_proxy"] = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), HOST]))
    return env
