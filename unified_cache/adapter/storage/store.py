"""An attached store, and the threads that call it. It outlasts every flush."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.runtime_context import get_device

from unified_cache.adapter.host.pools import HostPools
from unified_cache.adapter.storage.backend import TESTED, Address, Backend, Mooncake
from unified_cache.adapter.storage.fingerprint import Fingerprints
from unified_cache.adapter.storage.jobs import Clear, Write
from unified_cache.adapter.storage.ledger import Ledger
from unified_cache.adapter.storage.metrics import StorageMetrics
from unified_cache.adapter.storage.objects import Objects
from unified_cache.adapter.storage.options import Options, obstacles
from unified_cache.adapter.storage.pages import check_pools
from unified_cache.adapter.storage.workers import Workers
from unified_cache.names import BACKEND

logger = logging.getLogger(__name__)

_READERS = 4
_WRITER_PATIENCE_SECONDS = 10
# What a flush copies aside for writes that are not done. This is on the scheduler's time.
_MOST_SAVED_PAGES, _MOST_SAVED_BYTES = 4096, 1 << 26
_NOT_REACHED = RuntimeError, ConnectionError, TimeoutError, AssertionError


class UnreachableError(Exception):
    """Nothing is known to be wrong with the settings."""


class Store:
    """Raises ValueError for settings that cannot work."""

    def __init__(
        self,
        options: Options,
        host: HostPools,
        fingerprints_of: Callable[[HiCacheStorageConfig], Fingerprints],
        metrics: StorageMetrics,
    ) -> None:
        if found := obstacles(options.backend):
            raise ValueError("; ".join(found))
        check_pools(host)
        self.options = options
        self.metrics = metrics
        # The fingerprint tells models apart, so the served name need not be the same everywhere.
        self.config = host.controller._generate_storage_config(BACKEND, dict(options.extra_config))
        if options.backend != "mooncake":
            # Others may let only the first rank write, if they hear that all have the same KV.
            self.config.is_mla_model = self.config.rank_replicated = False
        self.fingerprints = fingerprints_of(self.config)
        address = Address(options.backend, self.config, host.group.get_entry().host_pool)
        kind = Mooncake if options.backend == "mooncake" else Backend
        self.backend = kind(address, get_device().device)
        self.objects = Objects(self.backend, metrics)
        self.ledger = Ledger()
        probe = partial(self.backend.exists, BACKEND)
        self.readers = Workers("reads", _READERS, options.patience, probe, metrics)
        self.writers = Workers("writes", 1, _WRITER_PATIENCE_SECONDS, probe, metrics)
        self._clearing: Clear | None = None
        self._left_over: list[Write] = []

    def connect(self, seconds: float) -> None:
        """Wait so long for the first attempt. After UnreachableError the workers keep trying."""
        attempt: Future[object] = Future()

        def run() -> None:
            try:
                attempt.set_result(self.backend.connect())
            except Exception as error:
                attempt.set_exception(error)

        threading.Thread(target=run, name="unified-cache-storage-connect", daemon=True).start()
        try:
            attempt.result(seconds)
        except _NOT_REACHED as error:
            cause = str(error) or f"no answer in {seconds:g} s"
            self.readers.go_down(cause)
            self.writers.go_down(cause)
            raise UnreachableError(cause) from error
        except Exception as error:
            raise ValueError(f"the back end did not start: {error}") from error
        if self.options.backend not in TESTED:
            logger.warning(
                "unified-cache: the %s storage back end is untested. Every object is checked, so"
                " a fault costs only hits.",
                self.options.backend,
            )

    @property
    def is_clearing(self) -> bool:
        return self._clearing is not None and not self._clearing.has_cleared

    def retry_clear(self) -> None:
        """SGLang has told the operator that the store is empty, so a failure cannot be the end."""
        job = self._clearing
        if job is not None and job.is_done and not job.has_cleared and self.writers.is_up():
            self._submit_clear()

    def clear(self) -> None:
        self.take_over([])
        if self._clearing is not None:
            self.writers.cancel(self._clearing)
        self._submit_clear()

    def _submit_clear(self) -> None:
        self._clearing = Clear(self.backend.clear, self.ledger)
        self.writers.submit(self._clearing, even_if_down=True)

    def take_over(self, writes: list[Write]) -> None:
        """Their slots are about to go. The newest go on from a copy, and the rest are dropped."""
        dropped, self._left_over = self._left_over, []
        pages = size = 0
        for write in reversed(writes):
            assert write.lease is not None
            more_pages, more_bytes = write.lease.extent()
            fits = (
                pages + more_pages <= _MOST_SAVED_PAGES and size + more_bytes <= _MOST_SAVED_BYTES
            )
            if fits and not write.is_done:
                pages, size = pages + more_pages, size + more_bytes
                write.lease.move_out()
                self._left_over.append(write)
            else:
                dropped.append(write)
        for write in dropped:
            self.drop(write)
        self.ledger.forget()

    def drop(self, write: Write) -> None:
        if not write.is_done:
            self.metrics.error("skipped")
        self.writers.cancel(write)

    def close(self) -> None:
        self.fingerprints.close()
        self.readers.close()
        self.writers.close()
