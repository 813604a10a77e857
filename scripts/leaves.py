"""Trees of a chosen form, built with no requests. Pages must be of one token."""

from array import array
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from unified_cache.engine.objects import TreeCache
from unified_cache.replay.engine import Engine, Slots
from unified_cache.replay.release import release

LEAF_TOKENS = 16
ONE_LEAF = {
    "FULL": Slots(full=LEAF_TOKENS),
    "SWA": Slots(window=LEAF_TOKENS),
    "mamba": Slots(state=1),
}
"""What to ask of each pool for it to give up one leaf."""


def pools_for(leaves: int) -> dict[str, Any]:
    """The fields of `Settings` for pools that so many leaves fill."""
    tokens = leaves * LEAF_TOKENS
    return {"page": 1, "tokens": tokens, "window_tokens": tokens, "states": leaves}


def store(engine: Engine, tokens: "array[int]") -> None:
    """Make the end of the tokens a resume point. The pools must have room for all of them."""
    state = engine.states.slots.alloc(1) if engine.settings.has_state else None
    slots = engine.allocator.alloc(len(tokens))
    engine.cache.insert(InsertParams(key=RadixKey(tokens), value=slots, mamba_value=state))


class Leaves:
    """Full pools, in which every prefix hangs from the root."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stored = 0
        self.refill()

    def refill(self) -> None:
        for _ in range(self._engine.free().full // LEAF_TOKENS):
            store(self._engine, self._tokens(self._stored))
            self._stored += 1

    def match(self, cache: TreeCache, age: int) -> int:
        """The hit for the leaf that was stored so many leaves ago."""
        key = RadixKey(self._tokens(self._stored - 1 - age))
        return cache.match_prefix(MatchPrefixParams(key=key)).device_prefix_len

    def evict(self, cache: TreeCache, pool: str) -> None:
        release().evict(cache, *ONE_LEAF[pool])

    @staticmethod
    def _tokens(number: int) -> "array[int]":
        return array("q", [number]) * LEAF_TOKENS
