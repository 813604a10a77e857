"""Turns the host tier's keys and slots into what a job needs."""

from functools import cached_property

from sglang.srt.mem_cache.hicache_storage import PoolName

from unified_cache.core.tree.key import Key
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools
from unified_cache.host.pools import HostPools
from unified_cache.storage.format import Layout, Run
from unified_cache.storage.identity.weights import Weights
from unified_cache.storage.jobs import Target
from unified_cache.storage.pages import Pages
from unified_cache.storage.store import Store


class Catalog:
    """Lazy, since SGLang adds a draft model's host pools after it has built the cache."""

    def __init__(self, store: Store, tier: Tier, host: HostPools, pools: Pools) -> None:
        self._store = store
        self._tier = tier
        self._host = host
        windows = pools.window_host_pools[: len(tier.windows)]
        self._names = {FULL: PoolName.KV, **dict(enumerate(windows, WINDOW))}
        if tier.shape.has_state:
            self._names[STATE] = PoolName.MAMBA

    @cached_property
    def pages(self) -> Pages:
        return Pages(self._host, self._names, self._tier.shape.page)

    @cached_property
    def layout(self) -> Layout:
        config, shape = self._store.config, self._tier.shape
        is_replicated = getattr(config, "is_rank_replicated", config.is_mla_model)
        # A draft model's KV may be divided between the ranks though the target's is not.
        has_draft = self._store.fingerprints.has_draft
        return Layout(
            page=shape.page,
            windows=tuple(window.length for window in self._tier.windows),
            has_state=shape.has_state,
            rank=config.attn_cp_rank * config.tp_size + config.tp_rank,
            shares_blocks=is_replicated and config.attn_cp_size == 1 and not has_draft,
        )

    @cached_property
    def snapshot_tokens(self) -> int:
        """How many tokens of FULL KV take as many bytes as a point's windows and state."""
        runs = [Run(pool, 0, length) for pool, length in enumerate(self.layout.windows, WINDOW)]
        runs += [Run(STATE, 0, 1)] * self.layout.has_state
        page = self.layout.page
        return self.pages.size(runs) * page // max(self.pages.size([Run(FULL, 0, page)]), 1)

    def follow_weights(self) -> None:
        self._store.fingerprints.follow(self.layout, self.pages)

    def target(self, key: Key, weights: Weights) -> Target:
        """The key must own its tokens."""
        self.follow_weights()
        fingerprint = self._store.fingerprints.of(weights, key.namespace)
        return Target(self._store.objects, self._store.ledger, self.layout, fingerprint, key)
