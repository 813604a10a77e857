"""Threads that call the store, behind a circuit breaker."""

import logging
import threading
from collections.abc import Callable
from time import monotonic

import torch

from unified_cache.metrics.storage import StorageMetrics
from unified_cache.storage.jobs import Job
from unified_cache.storage.pages import CancelledError

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 3
_PROBE_EVERY_SECONDS = 0.5
_WARN_EVERY_SECONDS = 60


class Workers:
    """Once the store has failed a few times, or been silent for `patience` seconds, jobs fail at
    once. An idle thread then calls `probe` until that returns in time.
    """

    def __init__(
        self,
        name: str,
        threads: int,
        patience: float,
        probe: Callable[[], object],
        metrics: StorageMetrics,
    ) -> None:
        self.patience = patience
        self._name = name
        self._probe = probe
        self._metrics = metrics
        self._changed = threading.Condition()
        self._queue: dict[Job, None] = {}
        self._running: set[Job] = set()
        self._failures = 0
        self._is_down = self._is_probing = self._is_closed = False
        self._answered_at = monotonic()
        self._warned_at: float | None = None
        self._pause_was_logged = False
        self._start(threads)

    def _start(self, threads: int) -> None:
        for _ in range(threads):
            name = f"unified-cache-storage-{self._name}"
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Job, even_if_down: bool = False) -> None:
        with self._changed:
            if self.is_up() or even_if_down:
                self._queue[job] = None
                self._changed.notify()
            else:
                self._fail(job)

    def cancel(self, job: Job) -> None:
        job.cancel()
        with self._changed:
            self._queue.pop(job, None)
        job.is_done = True

    def is_up(self) -> bool:
        with self._changed:
            if self._running and not self._is_down:
                silence = min(job.silence() for job in self._running)
                if min(silence, monotonic() - self._answered_at) > self.patience:
                    self.go_down(f"no answer for {self.patience:g} s")
            return not self._is_down

    def go_down(self, cause: object) -> None:
        with self._changed:
            self._is_down, now = True, monotonic()
            for job in [job for job in self._queue if job.operation != "clear"]:
                del self._queue[job]
                self._fail(job)
            self._changed.notify_all()
            if self._warned_at is None or now - self._warned_at > _WARN_EVERY_SECONDS:
                self._warned_at, self._pause_was_logged = now, True
                logger.warning(
                    "unified-cache: storage %s are paused until the store answers again: %s",
                    self._name,
                    cause,
                )

    def close(self) -> None:
        """The threads end when the queue is empty. Nobody waits for them."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _fail(self, job: Job) -> None:
        self._metrics.error("skipped")
        job.is_done = True

    def _work(self) -> None:
        while self._serve_once():
            pass

    def _serve_once(self) -> bool:
        with self._changed:
            while not (self._queue or self._is_closed or (self._is_down and not self._is_probing)):
                self._changed.wait()
            if self._queue:
                job = next(iter(self._queue))
                del self._queue[job]
                job.heard_at = monotonic()
                self._running.add(job)
            elif self._is_closed:
                return False
            else:
                job, self._is_probing = None, True
                self._changed.wait(_PROBE_EVERY_SECONDS)
        if job is None:
            self._try_again()
        else:
            self._run(job)
        return True

    def _run(self, job: Job) -> None:
        start, failure = monotonic(), None
        try:
            with torch.inference_mode():  # each thread has its own, and the pools may need it
                job.run()
        except CancelledError:
            pass
        except Exception as error:  # whatever a back end raises, it costs only hits
            failure = f"{type(error).__name__}: {error}"
            self._metrics.error("failed", failure)
        self._metrics.took(job.operation, monotonic() - start)
        with self._changed:
            self._running.remove(job)
            self._answered_at = monotonic()
            self._failures = self._failures + 1 if failure else 0
            if self._failures >= _FAILURES_IN_A_ROW:
                self.go_down(failure)
            elif (slowest := max(job.slowest_answer, job.silence())) > self.patience:
                self.go_down(f"an answer took {slowest:.1f} s")
        job.is_done = True

    def _try_again(self) -> None:
        start = monotonic()
        try:
            self._probe()
            is_back = monotonic() - start <= self.patience
        except Exception:
            is_back = False
        with self._changed:
            self._is_probing = False
            if is_back:
                self._is_down, self._failures, self._answered_at = False, 0, monotonic()
                if self._pause_was_logged:
                    self._pause_was_logged = False
                    logger.info("unified-cache: storage %s go on.", self._name)
