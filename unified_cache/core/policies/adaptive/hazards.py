"""Learns when resume points are used, and so what keeping one is worth at each age.

The model is proportional hazards (Cox, 1972): a rate of use for each role and age, times a factor
for each trait. Say agents return after 100 admissions. A point of age 90 is then worth ten times a
new one, since it must be kept a tenth as long for its use. One of age 200 is worth next to nothing.

Only + - * / are used, so that every rank computes the same bits.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

AGES = (0, 4, 8, 12, *(12 * 3**n // 2**n for n in range(1, 18)))
"""Where each stage of a point's life begins, in admissions. The last one ends its life."""
STAGES = len(AGES) - 1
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
    """A *group* is a number that stands for a role and a value of each trait. Groups are numbered
    as they turn up, so a fit costs only as much as the traffic is varied.
    """

    def __init__(self, priors: Sequence[float], traits: Sequence[int] = ()) -> None:
        """`priors` are each role's chance of use in a stage, before there is any evidence.
        `traits` has the number of values of each.
        """
        most = len(priors) * prod(traits)
        self._priors = np.array(priors)[:, None]
        self._factors = [np.ones(values) for values in traits]
        self._groups: dict[tuple[int, ...], int] = {}
        # Each group's role, and below that its values.
        self._kinds = np.zeros((1 + len(traits), most), dtype=int)
        self.uses, self.trials = (array("d", bytes(8 * most * STAGES)) for _ in range(2))
        """At `group * STAGES + stage`. The caller adds to them."""
        self._counts = [np.frombuffer(each).reshape(most, -1) for each in (self.uses, self.trials)]
        # Old stages see few points, and need longer to fill, so they remember for longer.
        self._memory = 1 - FIT_EVERY / np.maximum(1024, 6 * _ENDS)
        self._scales = _FACTORS if traits else np.ones(1)
        self._scale_list: list[float] = self._scales.tolist()
        self._plain_scale = int(np.abs(self._scales - 1).argmin())
        self.since = 0
        """Points born before this admission are no evidence."""
        self.fit()

    def group(self, *kind: int) -> int:
        """Of a role, and then a value of each trait."""
        group = self._groups.get(kind)
        if group is None:
            group = self._groups[kind] = len(self._groups)
            self._kinds[:, group] = kind
            if "curves" in vars(self):
                self.curves.append(self._curve_of(kind))
        return group

    def forget(self, now: int) -> None:
        self.since = now
        for counts in self._counts:
            counts[:] = 0
        self._factors = [np.ones_like(factors) for factors in self._factors]
        self.fit()

    def fit(self) -> None:
        """One round of iterative scaling. Each estimate shrinks towards a more general one."""
        factors = self._products()
        group_uses, trials = (counts[: len(factors)] for counts in self._counts)
        roles, *traits = self._kinds[:, : len(factors)]
        uses = self._per_role(group_uses, roles)
        exposure = self._per_role(trials * factors[:, None], roles) * _RECENCY
        by_role = _shrink(uses.sum(1)[:, None], exposure.sum(1)[:, None], self._priors)
        by_age = _shrink(uses.sum(0), (exposure * by_role).sum(0), 1.0)
        self._rates = _shrink(uses, exposure, by_role * by_age) * _RECENCY

        used, expected = group_uses.sum(1), (trials * self._rates[roles]).sum(1)
        for old, values in zip(self._factors, traits, strict=True):
            others = factors / old[values]
            seen = np.bincount(values, used, len(old)).astype(float, copy=False)
            foreseen = np.bincount(values, expected * others, len(old)).astype(float, copy=False)
            old[:] = _shrink(seen, foreseen, 1.0, weight=4)
            factors = others * old[values]
        group_uses *= self._memory
        trials *= self._memory
        # A curve for each role and scale that has been asked for.
        self._table: dict[int, list[float]] = {}
        vars(self).pop("curves", None)

    @cached_property
    def curves(self) -> list[list[float]]:
        """For each group and stage: the expected uses for each admission that a point is held, if
        it is held as long as pays. Last, the chance that a new point is ever used.

        They take as long as the fit, so they wait for the call that first needs them.
        """
        scales = self._scales
        rounded = np.minimum(np.searchsorted(scales, self._products()), len(scales) - 1)
        return self._look_up((self._kinds[0, : len(rounded)] * len(scales) + rounded).tolist())

    def plain_curve(self, group: int) -> list[float]:
        """The curve of a group's role, whatever its traits."""
        row = int(self._kinds[0, group]) * len(self._scales) + self._plain_scale
        return self._table.get(row) or self._look_up([row])[0]

    def _curve_of(self, kind: tuple[int, ...]) -> list[float]:
        """For one new group, NumPy's calls would cost more than the arithmetic."""
        scales, (role, *values) = self._scale_list, kind
        factor = prod(map(np.ndarray.item, self._factors, values))
        row = role * len(scales) + bisect_left(scales, factor, hi=len(scales) - 1)
        return self._table.get(row) or self._look_up([row])[0]

    def _look_up(self, rows: list[int]) -> list[list[float]]:
        if missing := [row for row in dict.fromkeys(rows) if row not in self._table]:
            roles, scales = np.divmod(missing, len(self._scales))
            rates = self._rates.T[:, roles] * self._scales[scales]
            survives = 1 / (1 + rates + rates * rates / 2)
            curves = np.zeros((STAGES + 2, len(missing)))
            curves[:STAGES], curves[-1] = _worth(rates, survives), 1 - survives.cumprod(0)[-1]
            self._table.update(zip(missing, curves.T.tolist(), strict=True))
        return [self._table[row] for row in rows]

    def _products(self) -> Floats:
        products = np.ones(len(self._groups))
        for factors, values in zip(self._factors, self._kinds[1:], strict=True):
            products *= factors[values[: len(products)]]
        return products

    def _per_role(self, counts: Floats, roles: NDArray[np.int_]) -> Floats:
        return np.array([counts[roles == role].sum(0) for role in range(len(self._priors))])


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
