"""Stores for tests: a real one in a folder, and one whose every call a test decides.

with serving_with_storage(folder, shape="swa") as server:
    server.serve(prompt)
    server.flush()  # which here lets the writes end first
    assert server.serve(prompt).req.storage_hit_length
"""

import random
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from support.in_process.host import HostOracle
from support.in_process.scheduler import serving
from unified_cache.replay.host import host_tier
from unified_cache.storage import client, fetch, jobs, store, workers

FOLDER_VARIABLE = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
HARMS = "flip", "zero", "swap", "delete", "truncate", "lengthen"


def storage_tier(policy="wait_complete", write_policy="write_through", ratio=2, **fields):
    """The `server_args`."""
    storage = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": policy}
    return host_tier(write_policy, ratio) | storage | {"load_format": "dummy"} | fields


@contextmanager
def serving_with_storage(folder, server_args=None, **settings):
    """On SGLang's `file` back end, with real threads."""
    settings = {"shape": "swa+mamba", "page": 16, "policy": None} | settings
    server_args, environment = server_args or {}, {FOLDER_VARIABLE: str(folder)}
    if "model_path" in server_args:  # then its files count, and their digests are kept
        server_args = {"load_format": "auto"} | server_args
        environment["SGLANG_CACHE_DIR"] = str(Path(folder).with_name("sglang"))
    with serving(
        server_args=storage_tier() | server_args,
        environment=environment | settings.pop("environment", {}),
        **settings,
    ) as server:
        cache = server.engine.cache
        server.link, server.host = server.engine.link, HostOracle(server)
        server.counts = lambda: cache.attachment.store.metrics.totals
        try:
            yield server
            server.run()
            server.engine.drain()
            server.link.finish()
            server.host.evict()
            assert not any(server.host.used().values()), f"the host keeps {server.host.used()}"
        finally:
            cache.detach_storage_backend()


def identity(server, caplog):
    """As the log gives it, once the weights have been hashed. The log must be at INFO."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        server.link.poll()
        if found := re.findall(r"the store is in use, with the identity (\w+)", caplog.text):
            caplog.clear()
            return found[-1]
        server.link.wait_for_store()
    raise AssertionError("the log never gave the store's identity")


def files(folder):
    return sorted(path for path in folder.iterdir() if path.is_file())


def harmed(kind, data, other, rng):
    """An object's bytes after that harm, or None. `other` is another object's."""
    at = rng.randrange(len(data))
    return {
        "flip": data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
        "zero": bytes(len(data)),
        "swap": other,
        "delete": None,
        "truncate": data[:at],
        "lengthen": b"\0" + data,
    }[kind]


def harm(kind, paths, rng):
    contents = [path.read_bytes() for path in paths]
    for number, (path, data) in enumerate(zip(paths, contents, strict=True)):
        data = harmed(kind, data or b"\0", contents[number - 1], rng)
        path.unlink() if data is None else path.write_bytes(data)


class Puppet:
    """Stands for the back end, the clock and the workers' threads. A job runs in a thread, but only
    while `advance` waits for it, and it stops before each call to the store.
    """

    def __init__(self):
        self.objects = {}
        self.fault = None
        """What the next calls do: "fail", "refuse", "garbage", or None for their work."""
        self.now = 0.0
        self.calls = 0
        self.lanes = []
        self._turns = {}
        self._back = threading.Semaphore(0)
        self._rng = random.Random(0)

    # The back end

    def _call(self):
        if (turn := self._turns.get(threading.current_thread())) is not None:
            self._back.release()
            turn.acquire()
        else:
            assert threading.current_thread().daemon, "the scheduler has called the store"
        self.calls += 1
        if self.fault == "fail":
            raise ConnectionError("the store is gone")

    def exists(self, key):
        self._call()
        return key in self.objects

    def get(self, key, buffer):
        self._call()
        data = self.objects.get(key)
        if data is not None and self.fault == "garbage":
            data = self._rng.randbytes(len(buffer))
        if data is None or len(data) < len(buffer):
            return None
        buffer.numpy().data[:] = data[: len(buffer)]
        return buffer

    def set(self, key, buffer):
        self._call()
        if self.fault != "refuse":
            data = buffer.numpy().tobytes()
            self.objects.setdefault(key, data[::-1] if self.fault == "garbage" else data)
        return self.fault != "refuse"

    def clear(self):
        self._call()
        self.objects.clear()

    # The workers

    def advance(self, calls=1):
        """Let each worker make so many calls. Return whether any had work."""
        had_work = False
        for number in range(calls):
            for lane in self.lanes:
                lane.recruit(may_probe=not number)
            if not self._turns:
                break
            had_work = True
            for turn in list(self._turns.values()):
                turn.release()
                self._back.acquire()
        return had_work

    def heal(self):
        self.fault = None
        while self.advance(1000):
            pass

    def spawn(self, work):
        def run():
            turn.acquire()
            try:
                work()
            finally:
                del self._turns[thread]
                self._back.release()

        thread, turn = threading.Thread(target=run, daemon=True), threading.Semaphore(0)
        self._turns[thread] = turn
        thread.start()
        return thread

    def is_running(self, thread):
        return thread in self._turns


@contextmanager
def puppet_store():
    puppet = Puppet()

    class Stepped(workers.Workers):
        def _start(self, threads):
            self._size, self._threads = threads, []
            puppet.lanes.append(self)

        def recruit(self, may_probe):
            self._threads = list(filter(puppet.is_running, self._threads))
            wants_probe = may_probe and self._is_down and not (self._is_probing or self._is_closed)
            if len(self._threads) < self._size and (self._queue or wants_probe):
                self._threads.append(puppet.spawn(self._serve_if_any))

        def _serve_if_any(self):
            if self._queue or (self._is_down and not self._is_probing):
                self._serve_once()

    def clock():
        return puppet.now

    with (
        patch.object(client, "create_client", lambda _: puppet),
        patch.object(store, "Workers", Stepped),
        patch.object(workers, "_PROBE_EVERY_SECONDS", 0),
        patch.object(workers, "monotonic", clock),
        patch.object(jobs, "monotonic", clock),
        patch.object(fetch, "monotonic", clock),
        patch.object(jobs, "monotonic", clock),
    ):
        try:
            yield puppet
        finally:
            puppet.heal()


@contextmanager
def serving_with_puppet(prefetch_policy="wait_complete", server_args=None, **settings):
    server_args = {"hicache_storage_prefetch_policy": prefetch_policy} | (server_args or {})
    with puppet_store() as puppet, serving_with_storage("", server_args, **settings) as server:
        server.puppet, server.link.wait_for_store = puppet, puppet.advance
        yield server
        puppet.heal()
