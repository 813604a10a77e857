"""Ways to divide memory between the pools, and the SGLang flags that ask for them."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from unified_cache.launch.costs import Costs
from unified_cache.plan.units import format_bytes
from unified_cache.replay.settings import Settings

SIZE_FLAGS = (
    "--max-total-tokens",
    "--swa-full-tokens-ratio",
    "--swa-prefix-tails",
    "--max-mamba-cache-size",
    "--mamba-full-memory-ratio",
)
_DECODE_LAG = 128
"""A decoding request frees the slots behind its window about this often."""
_RATIO_DIGITS = 4
_YIELD = 0.99
"""The step by which the other pools give way, when the FULL pool cannot shrink further."""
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

    def bytes_at(self, costs: Costs) -> tuple[int, int, int]:
        """For each pool. SGLang allocates one state more than it is asked for."""
        return (
            self.tokens * costs.full_token,
            self.window_tokens * costs.swa_token,
            (self.states + 1) * costs.state,
        )


class Mix(NamedTuple):
    """What goes with each FULL token, whatever the memory."""

    window_tokens: float
    states: float


USUAL = (Mix(0.8, 1 / 3413), Mix(0.2, 1 / 8192), Mix(0.05, 1 / 32768))
"""From about SGLang's default to nearly all FULL."""


class Splitter:
    """Makes splits in which `serving.max_running` requests can run, and the longest one fits."""

    def __init__(
        self, costs: Costs, serving: Settings, longest: int, least_window: int = 0
    ) -> None:
        self.costs, self._page = costs, serving.page
        # The scheduler plans one chunk while the one before it runs.
        window = 2 * min(serving.chunk, longest)
        window += serving.max_running * (costs.window + _DECODE_LAG + 2 * self._page)
        window = self._round_up(max(window, least_window)) if costs.swa_token else 0
        # The SWA pool cannot be the larger one.
        tokens = max(window, self._round_up(longest + _SPARE_TOKENS) + self._page)
        states = costs.states_per_request * serving.max_running if costs.state else 0
        self.least = Split(tokens, window, states)
        self.least_memory = self._price(tokens, Mix(0, 0))

    def split(self, memory: int, mix: Mix) -> Split:
        """The largest pools that fit, as near to `mix` as serving allows."""
        if memory < self.least_memory:
            raise ValueError(
                f"{format_bytes(memory)} is too little: serving this trace takes at least"
                f" {format_bytes(self.least_memory)} ({self.least_memory:,} bytes). Give more"
                " --memory, a lower --concurrency, or smaller chunks."
            )
        while not self._fits(self.least.tokens, mix, memory):
            mix = Mix(*(share * _YIELD for share in mix))
        fits, too_many = self.least.tokens // self._page, memory // self._page + 1
        while too_many - fits > 1:
            pages = (fits + too_many) // 2
            if self._fits(pages * self._page, mix, memory):
                fits = pages
            else:
                too_many = pages
        return self._sized(fits * self._page, mix)

    def _fits(self, tokens: int, mix: Mix, memory: int) -> bool:
        return self._price(tokens, mix) <= memory

    def _price(self, tokens: int, mix: Mix) -> int:
        """SGLang charges for the window tokens before it rounds them to pages."""
        split = self._sized(tokens, mix)
        charged = split._replace(window_tokens=math.ceil(tokens * split.swa_ratio))
        return sum(charged.bytes_at(self.costs))

    def _sized(self, tokens: int, mix: Mix) -> Split:
        ratio, states = 0.0, 0
        if self.costs.swa_token:
            # The flag is a short decimal, and the pool follows from the flag.
            least = (self.least.window_tokens + 1) / tokens
            scale = 10 ** (_RATIO_DIGITS - math.ceil(math.log10(least)))
            wanted = float(f"{mix.window_tokens:.{_RATIO_DIGITS}g}")
            ratio = min(1.0, max(wanted, math.ceil(least * scale) / scale))
        if self.costs.state:
            states = max(self.least.states, int(tokens * mix.states))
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
        """The first among equals."""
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
    """A few resume points for each conversation of this length. `USUAL` assumes long ones."""
    points = _POINTS_PER_CONVERSATION / length
    return Mix(points * window, points)


def mix_of(split: Split) -> Mix:
    return Mix(split.swa_ratio, split.states / split.tokens)


def _alike(one: Split, other: Split) -> bool:
    """Pools within a tenth of each other are not worth a second replay."""
    return all(abs(a - b) <= max(a, b) / 10 for a, b in zip(one[:3], other[:3], strict=True))
