"""Looks for the best way to divide memory between the pools, in a small, fixed number of replays.

A `Mix` gives proportions, and `Splitter` turns it into the largest pools that fit the memory. What
a slot costs and what running requests hold come from the server's own `Needs`. `Search` replays a
few mixes, and then climbs from the best: each round tries two of its neighbours, in which the SWA
pool, the state pool or both are larger or smaller by a factor of 2, and later of 1.41.

For example, if 0.2 SWA tokens per FULL token and a state per 8,192 is best so far, the next round
tries (0.4, one per 4,096) and (0.1, one per 16,384).
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from unified_cache.plan.units import format_bytes
from unified_cache.sizing.rule import Needs, Sizes

SIZE_FLAGS = (
    "--max-total-tokens",
    "--swa-full-tokens-ratio",
    "--swa-prefix-tails",
    "--max-mamba-cache-size",
    "--mamba-full-memory-ratio",
)
_RATIO_DIGITS = 4
_SHRINK = 0.99
"""The factor by which a mix is scaled down, again and again, until the least FULL pool fits."""
_SPARE_TOKENS = 8
"""SGLang refuses a prompt that comes within a few tokens of the size of the FULL pool."""

ROUNDS = 4
SPLITS_PER_ROUND = 2
"""Fixed, so that the answer does not depend on the number of cores."""

_POINTS_PER_CONVERSATION = 2
_STEPS = (2, 2**0.5)
# A resume point needs a window and a state, so those two pools mostly grow or shrink together.
_DIRECTIONS = ((1, 1), (-1, -1), (-1, 0), (1, 0), (0, 1), (0, -1))


class Split(NamedTuple):
    """Pool sizes, as a server arrives at them. A pool that the model lacks has 0."""

    tokens: int
    window_tokens: int = 0
    states: int = 0
    swa_ratio: float = 0

    def flags(self, attention_replicas: int = 1) -> list[str]:
        flags = ["--max-total-tokens", str(self.tokens)]
        flags += ["--swa-full-tokens-ratio", f"{self.swa_ratio:g}"] * bool(self.window_tokens)
        states = self.states * attention_replicas  # of the three, SGLang divides only this
        return flags + ["--max-mamba-cache-size", str(states)] * bool(states)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.tokens, self.window_tokens, self.states)

    @property
    def allocated(self) -> Sizes:
        """The slots that take memory. SGLang allocates one state more than it is asked for."""
        return self.sizes._replace(states=self.states + 1)


class Mix(NamedTuple):
    """The SWA tokens and the states for each FULL token."""

    window_tokens: float
    states: float


USUAL = (Mix(0.8, 1 / 3413), Mix(0.2, 1 / 8192), Mix(0.05, 1 / 32768))
"""From about SGLang's default to nearly all FULL."""


def least_sizes(needs: Needs, running: int) -> Sizes:
    """The SWA and state pools in which so many requests can run, by the server's own rule."""
    return Sizes(0, needs.window_tokens_for(running), running * needs.states_per_request)


class Splitter:
    """Makes splits that fit the longest request, and are no smaller than `least`."""

    def __init__(self, slot_bytes: Sizes, page: int, longest: int, least: Sizes) -> None:
        self._slot_bytes, self._page = slot_bytes, page
        window = self._round_up(least.window_tokens)
        # SGLang's SWA pool cannot be larger than its FULL pool.
        tokens = max(window, self._round_up(longest + _SPARE_TOKENS) + page)
        self._least = Sizes(tokens, window, least.states)
        self.least_memory = self._price(tokens, Mix(0, 0))

    def split(self, memory: int, mix: Mix) -> Split:
        """The largest pools that fit, as near to `mix` as the least sizes allow."""
        if memory < self.least_memory:
            raise ValueError(
                f"{format_bytes(memory)} is too little: serving this trace takes at least"
                f" {format_bytes(self.least_memory)} ({self.least_memory:,} bytes). Give more"
                " --memory, a lower --concurrency, or smaller chunks."
            )
        while not self._fits(self._least.tokens, mix, memory):
            mix = Mix(*(share * _SHRINK for share in mix))
        sizes = range(self._least.tokens, self._least.tokens + memory, self._page)
        too_large = bisect_left(sizes, True, key=lambda tokens: not self._fits(tokens, mix, memory))
        return self._sized(sizes[too_large - 1], mix)

    def _fits(self, tokens: int, mix: Mix, memory: int) -> bool:
        return self._price(tokens, mix) <= memory

    def _price(self, tokens: int, mix: Mix) -> int:
        """SGLang charges for the window tokens before it rounds them to pages."""
        split = self._sized(tokens, mix)
        charged = split._replace(window_tokens=math.ceil(tokens * split.swa_ratio))
        return charged.allocated.bytes_at(self._slot_bytes)

    def _sized(self, tokens: int, mix: Mix) -> Split:
        ratio, states = 0.0, 0
        if self._slot_bytes.window_tokens:
            # The operator types the ratio, so it is rounded first, and the pool follows from that.
            least = (self._least.window_tokens + 1) / tokens
            scale = 10 ** (_RATIO_DIGITS - math.ceil(math.log10(least)))
            wanted = float(f"{mix.window_tokens:.{_RATIO_DIGITS}g}")
            ratio = min(1.0, max(wanted, math.ceil(least * scale) / scale))
        if self._slot_bytes.states:
            states = max(self._least.states, int(tokens * mix.states))
        return Split(tokens, self._round_down(tokens * ratio), states, ratio)

    def _round_down(self, tokens: float) -> int:
        return int(tokens) // self._page * self._page

    def _round_up(self, tokens: int) -> int:
        return self._round_down(tokens + self._page - 1)


class Search:
    """Climbs from the best of `starts`. `score` gives the hit rates of several splits at once."""

    def __init__(
        self,
        splitter: Splitter,
        memory: int,
        starts: Sequence[Mix],
        score: Callable[[Sequence[Split]], Sequence[float]],
    ) -> None:
        self._splitter, self._memory, self._score = splitter, memory, score
        self.rates: dict[Split, float] = {}
        self._try([splitter.split(memory, mix) for mix in starts])

    @property
    def best(self) -> Split:
        """If several tie, the one that was tried first."""
        return max(self.rates, key=self.rates.__getitem__)

    def refine(self) -> bool:
        """Play one round. False if there was nothing left to try."""
        splits = list(islice(self._untried_neighbours(), SPLITS_PER_ROUND))
        self._try(splits)
        return bool(splits)

    def _try(self, splits: Sequence[Split]) -> None:
        distinct = list(dict.fromkeys(splits))
        self.rates.update(zip(distinct, self._score(distinct), strict=True))

    def _untried_neighbours(self) -> Iterator[Split]:
        seen, centre = list(self.rates), mix_of(self.best)
        for step in _STEPS:
            for window, state in _DIRECTIONS:
                mix = Mix(centre.window_tokens * step**window, centre.states * step**state)
                split = self._splitter.split(self._memory, mix)
                if not any(_alike(split, other) for other in seen):
                    seen.append(split)
                    yield split


def suited_to(length: float, window: int) -> Mix:
    """Two resume points for each conversation of this length. `USUAL` suits long ones."""
    points = _POINTS_PER_CONVERSATION / length
    return Mix(points * window, points)


def mix_of(split: Split) -> Mix:
    return Mix(split.swa_ratio, split.states / split.tokens)


def _alike(one: Split, other: Split) -> bool:
    """Pools within a tenth of each other are not worth a second replay."""
    return all(abs(a - b) <= max(a, b) / 10 for a, b in zip(one.sizes, other.sizes, strict=True))
