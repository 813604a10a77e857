"""Run the project's commands as a user does, from outside."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "test" / "support" / "fixtures"
"""What earlier releases wrote. No file there may change."""
UNIFIED_CACHE = (sys.executable, "-m", "unified_cache")


def script(name):
    """Import a module from `scripts/`, where each finds the others by their bare names."""
    if (folder := str(ROOT / "scripts")) not in sys.path:
        sys.path.insert(0, folder)
    return import_module(name)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output_of(*command, **options):
    """The standard output of a command that must succeed."""
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Job:
    """A command in a process group of its own, as a shell starts one."""

    def __init__(self, process):
        self.process = process
        self.output = ""

    def read_until(self, text):
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return line
        raise AssertionError(f"It ended without printing {text!r}:\n{self.output}")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal(self, number):
        """Signal the group, as a terminal does. Return the exit code and what still runs."""
        descendants = self.descendants()
        assert descendants, "It has started no process."
        os.killpg(self.process.pid, number)
        self.output += self.process.stdout.read()
        code = self.process.wait()
        _, left = psutil.wait_procs(descendants, timeout=5)
        return code, [process for process in left if _runs(process)]


@contextmanager
def job(*command, **options):
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # Tests that were started in the background would pass on that Ctrl-C is ignored.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield Job(process)
        finally:
            process.terminate()


def _runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE  # a container's init may never reap it
    except psutil.NoSuchProcess:
        return False
