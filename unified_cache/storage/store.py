"""An attached store and the threads that call it, which outlast every flush."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from secrets import randbits

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.runtime_context import get_device, get_memory

from unified_cache.engine.pools import Pools
from unified_cache.host.pools import HostPools
from unified_cache.metrics.storage import StorageMetrics
from unified_cache.names import BACKEND
from unified_cache.settings import StartupError
from unified_cache.storage.client import TESTED, Address, Backend, Mooncake
from unified_cache.storage.identity import weights
from unified_cache.storage.identity.fingerprint import Fingerprints
from unified_cache.storage.identity.model_files import Launch
from unified_cache.storage.jobs import Clear, Ledger, Write
from unified_cache.storage.objects import Objects
from unified_cache.storage.options import Options, obstacles, refusal_of
from unified_cache.storage.pages import check_pools
from unified_cache.storage.workers import Workers

logger = logging.getLogger(__name__)

_READERS = 4
_WRITER_PATIENCE_SECONDS = 10
# What a flush copies aside for writes that are not done. This is on the scheduler's time.
_MOST_SAVED_BYTES = 1 << 26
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
        probe = partial(self.backend.exist, [BACKEND])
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
        room = _MOST_SAVED_BYTES
        for write in reversed(writes):
            assert write.lease is not None
            if (size := write.lease.size()) <= room and not write.is_done:
                room -= size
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


_START_UP_SECONDS = 60
_ATTACH_SECONDS = 10


class Attachment:
    def __init__(
        self, host: HostPools, pools: Pools, new_metrics: Callable[[], StorageMetrics]
    ) -> None:
        self.store: Store | None = None
        self._host = host
        self._pools = pools
        self._new_metrics = new_metrics
        self._launch = Launch()
        weights.follow_updates()

    @cached_property
    def _metrics(self) -> StorageMetrics:
        return self._new_metrics()

    @cached_property
    def _run(self) -> int:
        """Pipeline stages are refused a store, and do not come here at the same step."""
        ranks = self._host.ranks
        return 0 if ranks.is_pipelined else ranks.agree([randbits(63)])[0]

    def check_new_pool(self) -> None:
        """SGLang adds a draft model's after it has built the cache."""
        try:
            if self.store is not None:
                check_pools(self._host)
        except ValueError as error:
            raise StartupError(f"{error}. Remove --hicache-storage-backend.") from error

    def start(self) -> None:
        """As the launch line says. A store that is down does not keep the server from starting."""
        flags = get_memory()
        if (name := flags.hicache_storage_backend) is None or not self._host.cache_prefixes:
            return
        try:
            self._open(name, flags.hicache_storage_backend_extra_config, None, _START_UP_SECONDS)
        except UnreachableError as error:
            logger.warning("unified-cache: starting without the %s store: %s", name, error)
        except ValueError as error:
            self.detach()
            raise StartupError(refusal_of(name, str(error))) from error

    def attach(
        self, name: str, extra_config: str | None, policy: str | None, write_policy: str | None
    ) -> str | None:
        """Return why not, if it fails on any rank."""
        if write_policy not in (None, current := self._host.controller.write_policy):
            return f"the write policy is {current}, and only a restart changes it"
        if self.store is not None:
            return f"the {self.store.options.backend} back end is attached. Detach it first"
        problem = None
        try:
            self._open(name, extra_config, policy, _ATTACH_SECONDS)
        except (ValueError, UnreachableError) as error:
            problem = str(error)
        ranks = self._host.ranks  # pipeline stages all refuse, and are not here at the same step
        if ranks.is_pipelined or not ranks.agree([problem is None])[0]:
            self.detach()
            return problem or "it has failed on another rank"
        return None

    def detach(self) -> None:
        if self.store is not None:
            self.store.close()
        self.store = self._host.controller.storage_backend = None

    def _open(self, name: str, extra_config: str | None, policy: str | None, wait: float) -> None:
        fingerprints_of = partial(Fingerprints, self._launch, self._run, self._pools)
        policy = policy or get_memory().hicache_storage_prefetch_policy
        options = Options.parse(name, extra_config, policy)
        self.store = store = Store(options, self._host, fingerprints_of, self._metrics)
        try:
            store.connect(wait)
        finally:
            # SGLang names this object's class in each reply. Given the real back end, it would
            # also describe stock's objects to routers.
            client = store.backend.client
            kind = name if client is None else type(client).__name__
            self._host.controller.storage_backend = type(kind, (), {})()
