"""What the cache holds, for SGLang's budget, its leak checks and its error messages. Read only."""

import torch
from torch import Tensor

from unified_cache.cache.reclaim import Reclaimer
from unified_cache.core.tree.integrity import check_integrity, check_nothing_is_due
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.pools import Pools


class Accounts:
    def __init__(self, *, tiers: list[Tier], pools: Pools, reclaimer: Reclaimer) -> None:
        """The device's tier comes first."""
        self.evictable = tiers[0].evictable
        self._tiers = tiers
        self._device = tiers[0]
        self._pools = pools
        self._reclaimer = reclaimer

    def protected(self, pool: int) -> int:
        return self._device.components[pool].locked + self._reclaimer.in_transit_sizes.get(pool, 0)

    def total(self) -> tuple[int, int]:
        """FULL tokens, and the slots of all other pools."""
        parts = self._device.components
        return parts[FULL].size, sum(part.size for part in parts[STATE:])

    def kv_slots(self) -> Tensor:
        cached = [node.kv for node in self._device.tree.nodes()]
        sent = [
            each.kv for duplicates in self._reclaimer.in_transit.values() for each in duplicates
        ]
        return torch.cat([self._pools.no_slots, *cached, *self._device.backlog, *sent])

    def state_slots(self) -> Tensor:
        cached = [node.state for node in self._device.tree.nodes() if node.state is not None]
        return torch.cat([self._pools.no_slots, *cached, *self._device.states.backlog])

    def check(self) -> None:
        for tier in self._tiers:
            check_integrity(tier)
            check_nothing_is_due(tier)

    def describe_pools(self) -> str:
        names = {FULL: "FULL tokens", STATE: "mamba states"}
        cached = [
            f"Cached {names.get(pool, f'tokens of window {pool - WINDOW}')}: "
            f"{self.evictable(pool)} evictable, {self.protected(pool)} locked\n"
            for pool in range(len(self._device.components))
            if pool != STATE or self._pools.has_state
        ]
        return "".join(cached) + f"Available tokens: {self._pools.allocator.available_size()}\n"

    def describe_nodes(self) -> str:
        return "".join(
            f"{node} parent={node.parent.id} locks={node.locks}"
            f" resume point={node.kind.name.lower() if node.resumable else '-'}\n"
            for node in self._device.tree.nodes()
        )
