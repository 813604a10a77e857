"""SGLang's host pools and transfer controller. They outlast every flush."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer, SidecarPoolSpec
from sglang.srt.mem_cache.pool_host import HostPoolGroup
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_memory
from sglang.srt.server_args import ServerArgs

from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine.pools import Pools
from unified_cache.engine.ranks import Ranks
from unified_cache.settings import StartupError

if TYPE_CHECKING:
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController


@dataclass
class Component:
    """What SGLang reads of a tree component. It also hangs the host pool on it."""

    pool: int
    pool_name: PoolName
    full_window_pages: int = 0


def describe_components(pools: Pools) -> dict[ComponentType, Component]:
    components = {ComponentType.FULL: Component(FULL, PoolName.KV)}
    for number, length in enumerate(pools.windows):
        components[pools.window_types[number]] = Component(
            WINDOW + number, pools.window_host_pools[number], -(-length // pools.page)
        )
    if pools.has_state:
        components[ComponentType.MAMBA] = Component(STATE, PoolName.MAMBA)
    return components


@dataclass(frozen=True)
class HostPools:
    controller: "HybridCacheController"
    group: HostPoolGroup
    sidecars: list[SidecarPoolSpec]
    """Pools that are indexed like another one, such as a draft model's KV. More may be added."""
    ranks: Ranks
    tokens: int
    """The size of the FULL pool."""
    cache_prefixes: bool
    """False if they are only for retracted requests. Then nobody would poll a tier's copies."""

    def window_pools(self, pools: Pools) -> list[PoolName]:
        names = list(pools.window_host_pools[: len(pools.windows)])
        if any(name not in self.group.entry_map for name in names):
            raise StartupError(
                "SGLang builds no host pool for this model's sliding window, so nothing could"
                " resume from the host. Remove --enable-hierarchical-cache."
            )
        return names

    def with_sidecars(self, parts: list[PoolTransfer], has_kv: bool) -> list[PoolTransfer] | None:
        """The parts of a copy, and those that must go with them."""
        present = {part.name for part in parts} | ({PoolName.KV} if has_kv else set())
        sidecars = [
            PoolTransfer(
                name=spec.pool_name,
                hit_policy=spec.hit_policy,
                indices_from_pool=spec.indices_from_pool,
            )
            for spec in self.sidecars
            if spec.indices_from_pool in present
        ]
        return parts + sidecars or None

    def clear(self) -> None:
        self._wait_for_streams()
        self.controller.reset()
        self.controller.mem_pool_host.clear()

    def destroy(self) -> None:
        self._wait_for_streams()
        self.group.destroy()

    def _wait_for_streams(self) -> None:
        """A copy would go on using pools that have been cleared or unmapped."""
        for ack in (*self.controller.ack_write_queue, *self.controller.ack_load_queue):
            ack.finish_event.synchronize()


def build_host_pools(
    cache: BasePrefixCache, server_args: ServerArgs, params: CacheInitParams, ranks: Ranks
) -> HostPools:
    """SGLang's builder sets what it builds on the cache."""
    from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (
        attach_hybrid_pool_to_unified_cache,
    )

    attach_hybrid_pool_to_unified_cache(
        cache, params, server_args, load_cache_event=threading.Event()
    )
    return HostPools(
        cache.cache_controller,
        cache.host_pool_group,
        cache.sidecar_pool_specs,
        ranks,
        cache.full_kv_pool_host.size,
        get_memory().enable_hierarchical_cache,
    )
