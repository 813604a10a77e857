"""The storage tier of one `Contents`: what is being written, and what is being fetched."""

from collections.abc import Hashable

from unified_cache.core.eviction.priorities import Priorities
from unified_cache.core.history.usage import Usage
from unified_cache.engine.pools import Pools
from unified_cache.engine.request import Req, attempt_of
from unified_cache.host.pools import HostPools
from unified_cache.host.tier import HostTier
from unified_cache.storage.catalog import Catalog
from unified_cache.storage.fetch import Fetches
from unified_cache.storage.identity.weights import Provenance
from unified_cache.storage.store import Store
from unified_cache.storage.write import Backups, Selection


class StorageTier:
    def __init__(
        self,
        store: Store,
        *,
        host: HostTier,
        host_pools: HostPools,
        pools: Pools,
        usage: Usage,
        provenance: Provenance,
        priorities: Priorities,
    ) -> None:
        self._catalog = catalog = Catalog(store, host.tier, host_pools, pools)
        self.backups = Backups(store, catalog, host, provenance, priorities)
        self.fetches = Fetches(store, catalog, host)
        self._store = store
        self._host = host
        self._ranks = host_pools.ranks
        self._pools = pools
        self._usage = usage
        self._provenance = provenance
        self._last_matched: tuple[Req, int] | None = None
        host.back_with(Selection(catalog, usage, self.backups.offer))

    def matched(self, req: Req, hit: int) -> int:
        """Return how deep the store's KV is known to match. A fork there deserves a checkpoint."""
        self._last_matched = req, hit
        fetch = self.fetches.by_request.get(req.cache_request_handle)
        return 0 if fetch is None or fetch.has_met_damage else fetch.kv_depth

    def prefetch(self, request: Hashable) -> None:
        """SGLang has just matched the request. Only that match shows its key, media included."""
        last, self._last_matched = self._last_matched, None
        if last is not None and last[0].cache_request_handle == request:
            req, hit = last
            self._follow_weights()
            key = self._pools.request_key(req, attempt_of(req).limit + self._pools.bigram)
            self.fetches.begin(request, key, hit)

    def span(self, request: Hashable) -> tuple[int, int] | None:
        """The positions that a waiting request has got from the store, or can expect."""
        fetch = self.fetches.by_request.get(request)
        if fetch is None or not fetch.depth:
            return None
        return fetch.hit, fetch.hit + fetch.loaded if fetch.loaded else fetch.depth

    def admitted(self, request: Hashable, tokens: int) -> None:
        self.fetches.end(request)
        if tokens:
            self._store.metrics.hit(tokens)

    def poll(self) -> None:
        """Every rank must call this equally often. All have the same jobs, so all skip together."""
        backups, fetches = self.backups, self.fetches
        self._follow_weights()
        self._store.retry_clear()
        if not (backups.queue or fetches.active):
            return
        backups.start()
        voters = fetches.voters()
        votes = [backups.finished(), *(int(n) for fetch in voters for n in fetches.vote(fetch))]
        agreed = iter(self._ranks.agree(votes))
        backups.unlock(next(agreed))
        fetches.settle(voters, agreed)

    def _follow_weights(self) -> None:
        has_kv = self._usage.clock or self._host.tier.tree.size or self.fetches.active
        self._provenance.follow(is_empty=not has_kv)
        self._catalog.follow_weights()

    def close(self) -> None:
        """No worker touches a slot after this."""
        self.fetches.close()
        self.backups.close()
        self._host.back_with(None)
