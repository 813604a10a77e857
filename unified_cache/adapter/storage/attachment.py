"""Attaches a store at start-up or through SGLang's routes, and detaches it."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from secrets import randbits

from sglang.srt.runtime_context import get_memory

from unified_cache.adapter import StartupError
from unified_cache.adapter.host.pools import HostPools
from unified_cache.adapter.pools import Pools
from unified_cache.adapter.storage import weights
from unified_cache.adapter.storage.fingerprint import Fingerprints
from unified_cache.adapter.storage.launch import Launch
from unified_cache.adapter.storage.metrics import StorageMetrics
from unified_cache.adapter.storage.options import Options, refusal_of
from unified_cache.adapter.storage.pages import check_pools
from unified_cache.adapter.storage.store import Store, UnreachableError

logger = logging.getLogger(__name__)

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
