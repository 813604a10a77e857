"""Learns when resume points are used, and so what holding one is worth at each age.

The model is proportional hazards (Cox, 1972): a rate of use for each role and age, times a factor
for each trait. Only + - * / are used, so that every rank computes the same bits.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

AGES = (0, 4, 8, 12, *(12 * 3**n // 2**n for n in range(1, 18)))
"""Where each stage of a point's life begins, in admissions. The last one ends its life."""
STAGES = len(AGES) - 1
TRAIT_VALUES = 4
FIT_EVERY = 64

_WIDTHS = np.array([end - start for start, end in pairwise(AGES)], dtype=float)
_ENDS = np.array(AGES[1:], dtype=float)
# Without evidence, the rate of use falls with age. That makes the order LRU's.
_RECENCY = 3 * _WIDTHS / (_ENDS + 16)
# A product of factors is rounded to one of these, so that few curves need computing.
_FACTORS = np.cumprod([1 / 16] + [1.2] * 30)
# Every pair of a stage and a later one, and where the pairs of each stage begin.
_HELD_FROM, _HELD_UNTIL = np.triu_indices(STAGES + 1, 1)
_FIRST_PAIRS = np.searchsorted(_HELD_FROM, range(STAGES))


class Hazards:
    """A *group* is a number that stands for a role and a value of each trait."""

    def __init__(self, priors: Sequence[float], traits: int) -> None:
        """`priors` are each role's chance of use in a stage, before there is any evidence."""
        self._priors = np.array(priors)[:, None]
        self._values = np.array(list(product(range(TRAIT_VALUES), repeat=traits)), dtype=int).T
        self._factors = np.ones((traits, TRAIT_VALUES))
        shape = len(priors), TRAIT_VALUES**traits, STAGES
        self.uses, self.trials = (array("d", bytes(8 * int(np.prod(shape)))) for _ in range(2))
        """At `group * STAGES + stage`. The caller adds to them."""
        self._uses, self._trials = (
            np.frombuffer(counts).reshape(shape) for counts in (self.uses, self.trials)
        )
        # Old stages see few points, and need longer to fill, so they remember for longer.
        self._memory = 1 - FIT_EVERY / np.maximum(1024, 6 * _ENDS)
        self._scales = _FACTORS if traits else np.ones(1)
        self.since = 0
        """Points born before this admission are no evidence."""
        self.fit()

    def forget(self, now: int) -> None:
        self.since = now
        self._uses[:] = self._trials[:] = 0
        self._factors[:] = 1
        self.fit()

    def fit(self) -> None:
        """One round of iterative scaling. Each estimate shrinks towards a more general one."""
        factors = self._products()
        uses = self._uses.sum(1)
        exposure = (self._trials * factors[:, None]).sum(1) * _RECENCY
        by_role = _shrink(uses.sum(1)[:, None], exposure.sum(1)[:, None], self._priors)
        by_age = _shrink(uses.sum(0), (exposure * by_role).sum(0), 1.0)
        rates = _shrink(uses, exposure, by_role * by_age) * _RECENCY

        used, expected = self._uses.sum((0, 2)), (self._trials * rates[:, None]).sum((0, 2))
        for trait, values in enumerate(self._values):
            others = factors / self._factors[trait, values]
            seen = np.bincount(values, used).astype(float, copy=False)
            foreseen = np.bincount(values, expected * others).astype(float, copy=False)
            self._factors[trait] = _shrink(seen, foreseen, 1.0, weight=4)
            factors = others * self._factors[trait, values]
        self._uses *= self._memory
        self._trials *= self._memory
        self._fitted = rates, factors
        vars(self).pop("curves", None)

    @cached_property
    def curves(self) -> list[list[float]]:
        """For each group and stage: the expected uses for each admission that a point is held, if
        it is held as long as pays. Last, the chance that a new point is ever used.

        They take as long as the fit, so they wait for the call that first needs them.
        """
        (rates, factors), scales = self._fitted, self._scales
        rates = (rates.T[:, :, None] * scales).reshape(STAGES, -1)
        survives = 1 / (1 + rates + rates * rates / 2)
        table = np.zeros((STAGES + 2, rates.shape[1]))
        table[:STAGES], table[-1] = _worth(rates, survives), 1 - survives.cumprod(0)[-1]
        curves = table.T.tolist()
        rounded = np.minimum(np.searchsorted(scales, factors), len(scales) - 1)
        rows = np.arange(0, len(curves), len(scales))[:, None] + rounded
        return [curves[row] for row in rows.ravel().tolist()]

    def _products(self) -> Floats:
        products = np.ones(self._uses.shape[1])
        for factors, values in zip(self._factors, self._values, strict=True):
            products *= factors[values]
        return products


def _shrink(uses: Floats, exposure: Floats, prior: Floats | float, weight: float = 2) -> Floats:
    """Uses for each unit of exposure, as if the prior had come from `weight` uses."""
    return (uses + weight) / (exposure + weight / prior)


def _worth(rates: Floats, survives: Floats) -> Floats:
    """The Gittins index of each stage: the best ratio of uses to time held, over all the stages at
    which one could give up. It rises while a use draws nearer, as LHD's hit density does (Beckmann
    et al., NSDI 2018), so a cache that thrashes holds some points to the end and drops the newest.

    Each row is a stage, and each column a curve.
    """
    uses = 1 - survives
    uses[1:] *= survives.cumprod(0)[:-1]
    # Summed from the end, where the terms are smallest, so that differences stay exact enough.
    to_come = np.zeros((2, STAGES + 1, rates.shape[1]))
    to_come[0, :-1], to_come[1, :-1] = uses, uses * _WIDTHS[:, None] / rates
    to_come = to_come[:, ::-1].cumsum(1)[:, ::-1]
    uses, held = to_come.take(_HELD_FROM, 1) - to_come.take(_HELD_UNTIL, 1)
    return np.maximum.reduceat(uses / held, _FIRST_PAIRS)
