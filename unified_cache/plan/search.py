"""Looks for the best split in a fixed, small number of replays."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from unified_cache.plan.splits import Mix, Split, Splitter

USUAL = (Mix(0.8, 1 / 3413), Mix(0.2, 1 / 8192), Mix(0.05, 1 / 32768))
"""From about SGLang's default to nearly all FULL."""
ROUNDS = 4
SPLITS_PER_ROUND = 2
"""Fixed, so that the answer does not depend on the number of cores."""

_POINTS_PER_CONVERSATION = 2
_STEPS = (2, 2**0.5)
# A resume point needs a window and a state, so those two pools mostly grow or shrink together.
_DIRECTIONS = ((1, 1), (-1, -1), (-1, 0), (1, 0), (0, 1), (0, -1))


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
