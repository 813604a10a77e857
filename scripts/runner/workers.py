"""Share the linters and the tests between the machine's cores.

A `Job` is one command, or a list of test files for one environment. A free worker starts the first
job that nobody has started. When there is none, it joins the job with the most work left, as one
more pytest that claims files from the same list (see claims.py).

For example, with two cores: one worker starts on the first release's tests. The other lints, sets
up the second release, runs its tests, and then takes over part of what the first has left.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from bootstrap import ROOT, python_of

# A pytest with SGLang imported, and the several servers that a nightly test may start.
BYTES_PER_WORKER = 7 << 30
# Another pytest first spends about 15 seconds on importing SGLang.
SECONDS_WORTH_JOINING = 30
_CLAIMS = str(Path(__file__).with_name("claims.py"))
_NO_TESTS_COLLECTED = 5


@dataclass
class Job:
    title: str
    set_up: Callable[[], Mapping[str, str]]
    """Returns the environment's variables. The worker calls it, so the others need not wait."""
    arguments: Sequence[str]
    """Python's, or pytest's if the job has files."""
    files: Mapping[str, float] = field(default_factory=dict)
    """Each test file and its estimated seconds, in the order in which to start them."""


@dataclass
class _Progress:
    job: Job
    claims: Path
    workers: int = 0
    ended: bool = False
    """Whether a worker has ended. Then the files are all claimed, or pytest was told to stop."""
    exit_codes: list[int] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)

    def seconds_left(self) -> float:
        times = enumerate(self.job.files.values())
        return sum(seconds for place, seconds in times if not (self.claims / str(place)).exists())

    def failure(self) -> int:
        """The first exit code that means one. `-k` may well choose nothing in one job."""
        fine = (0, _NO_TESTS_COLLECTED) if self.job.files else (0,)
        return next((code for code in self.exit_codes if code not in fine), 0)


def room_for_workers() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_WORKER))


def run(jobs: Sequence[Job], workers: int) -> int:
    """Run every job, even after one has failed. Print a summary, and return the exit code."""
    start = time.monotonic()
    with TemporaryDirectory(prefix="claims-") as folder:
        board = _Board(jobs, Path(folder))
        with ThreadPoolExecutor(workers) as pool:
            try:
                for worker in [pool.submit(board.work) for _ in range(workers)]:
                    worker.result()
            except KeyboardInterrupt:
                # The commands got the Ctrl-C too. The pool waits while they stop their servers.
                board.interrupted = True
                return 130

    print(f"\n== Summary, after {time.monotonic() - start:.0f} s")
    for each in board.progress:
        print(f"{'FAILED' if each.failure() else 'passed'}  {each.job.title}")
        for line in each.summary:
            print(f"          {line}")
    test_codes = {code for each in board.progress if each.job.files for code in each.exit_codes}
    if test_codes == {_NO_TESTS_COLLECTED}:
        print("FAILED  no test was chosen")
        return _NO_TESTS_COLLECTED
    return int(any(each.failure() for each in board.progress))


class _Board:
    """The jobs, and who is on them."""

    def __init__(self, jobs: Sequence[Job], folder: Path) -> None:
        self.progress = [_Progress(job, folder / str(number)) for number, job in enumerate(jobs)]
        self.interrupted = False
        self._lock = threading.Lock()
        for each in self.progress:
            each.claims.mkdir()

    def work(self) -> None:
        while progress := self._take():
            try:
                code = self._execute(progress)
            except SystemExit as failed_set_up:
                progress.summary.append(str(failed_set_up))
                code = 1
            progress.exit_codes.append(code)
            progress.ended = True

    def _take(self) -> _Progress | None:
        with self._lock:
            going = [each for each in self.progress if not (each.ended or self.interrupted)]
            chosen = next((each for each in going if not each.workers), None)
            if chosen is None:
                left = [(each.seconds_left() / each.workers, each) for each in going]
                seconds, chosen = max(left, key=lambda pair: pair[0], default=(0, None))
                if chosen is None or seconds < SECONDS_WORTH_JOINING:
                    return None
            chosen.workers += 1
            return chosen

    def _execute(self, progress: _Progress) -> int:
        job = progress.job
        # Every core has a worker, so torch's threads would only spin while they wait for a core.
        env = {"OMP_NUM_THREADS": "1", **job.set_up(), "PYTHONUNBUFFERED": "1"}
        if self.interrupted:
            return 130
        pytest = ["-P", _CLAIMS, str(progress.claims), *job.files] if job.files else []
        result = ""
        with subprocess.Popen(
            [python_of(env), *pytest, *job.arguments],
            cwd=ROOT,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                sys.stdout.write(f"[{job.title}] {line}\n")
                sys.stdout.flush()
                if re.match(r"(FAILED|ERROR) \S", line):  # a captured log pads its "ERROR"
                    progress.summary.append(line)
                # pytest's result is its last heading. Libraries may print after it, as they exit.
                if line.startswith("=") or not job.files:
                    result = line.strip("= ")
        killed = process.returncode < 0
        progress.summary.append(f"killed by signal {-process.returncode}" if killed else result)
        return process.returncode
