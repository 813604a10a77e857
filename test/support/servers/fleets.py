"""Workers behind a real router: smg, or NVIDIA Dynamo's frontend.

Dynamo listens on every address, so it runs only in a private network. `install` needs the package
index, so call it before entering one.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from support.commands import script
from support.servers.network import is_private
from unified_cache.cpu.ports import HOST, free_port
from unified_cache.cpu.server import CpuServer

PACKAGES = "smg==1.13.0", "ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1", "redis<9", "blake3"
FOLDER = Path(sys.prefix, "overlays", re.sub(r"[^\w.]+", "-", " ".join(PACKAGES)))
NAME = "model"
_START_SECONDS = 600


def install():
    """Beside the environment, and without their dependencies, which would move SGLang's."""
    if not FOLDER.exists():
        partial = FOLDER.with_name(f"partial-{os.getpid()}")
        env = {**os.environ, "VIRTUAL_ENV": sys.prefix}
        script("bootstrap").install(["--no-deps", "--target", str(partial), *PACKAGES], env)
        partial.rename(FOLDER)


def _python_path():
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER)]))


class _DynamoWorker(CpuServer):
    def _prepare(self, folder):
        launch = super()._prepare(folder)
        return launch._replace(words=["support.servers.dynamo_worker", *launch.words[1:]])

    def _wait_until_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while "Model registration succeeded" not in self.log():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("Dynamo's worker did not start")
            time.sleep(0.1)


class Fleet(ExitStack):
    """`workers` are `CpuServer`s, which take `options`. A test may stop one and enter it again."""

    def __init__(self, folder, model, flags, *, count=2, **options):
        super().__init__()
        self.folder, self.url = Path(folder), None
        self._log = self.folder / "router.log"
        flags = [*flags, "--served-model-name", NAME]
        self.workers = [self._worker(model, flags, **options) for _ in range(count)]

    def __enter__(self):
        with ExitStack() as undo:
            for worker in self.workers:
                undo.enter_context(worker)
            self.push(undo.pop_all())
        return self

    def route(self, *flags):
        """Start the router, in place of the last one."""
        if self.url is not None:
            self.router.kill()
            self.router.wait()
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        env = {"HF_HUB_OFFLINE": "1", "HOME": str(self.folder), "PYTHONPATH": _python_path()}
        with self._log.open("w") as log:
            command = [sys.executable, "-m", *map(str, self._command(port)), *flags]
            router = subprocess.Popen(command, env=env | self._env(), stdout=log, stderr=log)
        self.router = self.enter_context(router)
        self.callback(router.kill)
        self.wait_for(len(self.workers))

    def wait_for(self, workers):
        """Until the router has exactly so many."""
        deadline = time.monotonic() + _START_SECONDS
        while self.router.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if self._healthy() == workers:
                    return
            time.sleep(0.2)
        raise AssertionError(self.log())

    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, path):
        return httpx.get(self.url + path, trust_env=False).raise_for_status()

    def _env(self):
        return {}


class Smg(Fleet):
    _worker = CpuServer

    def _command(self, port):
        return (
            *("smg.cli", "launch", "--host", HOST, "--port", port),
            *("--prometheus-host", HOST, "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1, "--health-check-interval-secs", 1),
            *("--worker-urls", *(worker.url for worker in self.workers)),
        )

    def _healthy(self):
        return sum(worker["is_healthy"] for worker in self.get("/workers").json()["workers"])


class Dynamo(Fleet):
    def _worker(self, model, flags, env=(), memory=None):
        assert is_private(), "Dynamo would listen on this machine's network"
        events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{free_port()}"})
        env = {**dict(env), **self._env(), "PYTHONPATH": _python_path()}
        return _DynamoWorker(model, [*flags, "--kv-events-config", events], env=env, memory=memory)

    def _env(self):
        return {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self.folder / "discovery"),
            "DYN_TCP_RPC_HOST": HOST,
        }

    def _command(self, port):
        return "dynamo.frontend", "--http-host", HOST, "--http-port", port

    def _healthy(self):
        instances = self.get("/health").json()["instances"]
        has_model = bool(self.get("/v1/models").json()["data"])
        return has_model * sum(each["endpoint"] == "generate" for each in instances)
