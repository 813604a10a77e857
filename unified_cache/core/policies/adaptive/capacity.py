"""How much a cache can hold. That depends on what runs, so it is read off the pools when full."""

from operator import mul

from unified_cache.core.node import Node
from unified_cache.core.slots import FULL, WINDOW
from unified_cache.core.tier import Tier

_SETTLING = 8  # in admissions


class Capacity:
    """Of several window pools, the first stands for all."""

    def __init__(self, device: Tier) -> None:
        self._tiers = [device]
        self._slot_bytes = device.shape.slot_bytes[: WINDOW + 1]
        self._is_exclusive = False
        # For each pool that has ever been short. Shared memory counts as FULL's, in bytes.
        self._limits: dict[int, int] = {}
        self._short: dict[int, None] = {}
        device.on_drop.append(self._dropping)

    def attach_host(self, host: Tier, is_exclusive: bool) -> None:
        """A hit on the host is a hit, so what the device drops is no longer lost."""
        self._tiers[0].on_drop.remove(self._dropping)
        host.on_drop.append(self._dropping)
        self._tiers.append(host)
        self._slot_bytes, self._is_exclusive = (), is_exclusive

    def measure(self) -> None:
        """Once for each admission. A full pool's contents swing by a request or two, and the
        limit follows their peaks.
        """
        for pool, limit in self._limits.items():
            size = self._size(pool)
            if size > limit:
                self._limits[pool] = size
            elif pool in self._short:
                self._limits[pool] = limit - (limit - size) // _SETTLING
        self._short.clear()

    def holds(self, slots: list[int]) -> bool:
        if self._slot_bytes:
            slots = [sum(map(mul, self._slot_bytes, slots))]
        for pool, limit in self._limits.items():  # noqa: SIM110 (a generator takes twice as long)
            if slots[pool] > limit:
                return False
        return True

    def _dropping(self, _: Node, short: int | None) -> None:
        if short is not None and (short <= WINDOW or self._slot_bytes):
            pool = FULL if self._slot_bytes else short
            self._short[pool] = None
            if pool not in self._limits:
                self._limits[pool] = self._size(pool)

    def _size(self, pool: int) -> int:
        if self._slot_bytes:
            sizes = [part.size for part in self._tiers[0].components]
            return sum(map(mul, self._slot_bytes, sizes))
        sizes = [tier.components[pool].size for tier in self._tiers]
        if not self._is_exclusive:
            return max(sizes)
        return sum(sizes) - (self._tiers[1].tree.borrowed if pool == FULL else 0)
