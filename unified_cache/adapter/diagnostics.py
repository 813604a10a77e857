"""What SGLang asks for when it checks the cache, or has run out of memory."""

import torch
from torch import Tensor

from unified_cache.adapter.parts import Parts
from unified_cache.core.integrity import check_integrity
from unified_cache.core.node import FULL, STATE, WINDOW


class Diagnostics(Parts):
    def all_values_flatten(self) -> Tensor:
        kv = [node.kv for node in self._tier.tree.nodes()]
        kv += [slots for pieces in self._tier.held.values() for slots in pieces]
        return torch.cat([self._pools.no_slots, *kv, *self._tier.freed])

    def all_mamba_values_flatten(self) -> Tensor:
        return torch.cat([self._pools.no_slots, *self._tier.states.slots.values()])

    def sanity_check(self) -> None:
        check_integrity(self._tier)
        if self._host is not None:
            check_integrity(self._host.tier)

    def available_and_evictable_str(self) -> str:
        names = {FULL: "FULL tokens", STATE: "mamba states"}
        return (
            "".join(
                f"Cached {names.get(pool, f'tokens of window {pool - WINDOW}')}: "
                f"{self._tier.evictable(pool)} evictable, {part.locked} locked\n"
                for pool, part in enumerate(self._tier.components)
                if pool != STATE or self._shape.has_state
            )
            + f"Available tokens: {self.token_to_kv_pool_allocator.available_size()}\n"
        )

    def pretty_print(self) -> None:
        for node in self._tier.tree.nodes():
            point = node.kind.name.lower() if node.resumable else "-"
            print(f"{node} parent={node.parent.id} locks={node.locks} resume point={point}")
        print(self.available_and_evictable_str(), end="")
