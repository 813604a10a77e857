"""Learns how far before the end of a prompt or an output the next request leaves it.

A chat template renders a prompt's last tokens anew, a second question replaces the first, and a
client rewrites a reply's closing tool call. None of them can use a point at the very end. So it
gets a *margin*: a window reaches that much further back, and a state is taken that much earlier.

Say a prompt of 1,030 tokens hit nothing, and states are possible every 64. The next request has
its first 1,000. A margin of 16 would have moved the state from 1,024 to 960, and saved 960 tokens.
Had the request repeated all 1,030, it would have cost 64. Each possible margin has a balance of
such gains and costs, and the best one is used.

To tell where a request leaves an end that may be long evicted, one token is kept for each margin.
"""

from unified_cache.core.tree.key import Key
from unified_cache.core.tree.slots import Untracked

MARGINS = 0, 16, 32, 64, 128, 256, 512, 1024, 2048
# Even a margin that costs no hit takes memory, or on some releases a forward pass. This is what
# each of its tokens must save, at an end that it moves.
_UPKEEP = 1 / 4
# A balance stays between these multiples of its margin. So a long margin needs more evidence than
# a short one, and none outlives its habit for long.
_LEAST, _MOST = -16, 64
_MOST_ENDS = 4096


def point_before(position: int, on_grid: int, step: int) -> int:
    """The last place for a point up to `position`, where one can be every `step` from `on_grid`."""
    return position - (position - on_grid) % step


class End(Untracked):
    """The end of one prompt or output."""

    floor: int
    """Where a request could resume without a point there."""
    points: tuple[int, ...]
    """For each margin, down to the floor."""
    tokens: tuple[int, ...]
    """The one before each point."""


class Margins:
    """For one kind of end. A window *spans* its margin, and serves every position in it."""

    def __init__(self, *, spans: bool, slot_price: float, on_trust: int) -> None:
        """`slot_price` is in tokens of KV. The first `on_trust` ends get the shortest margin."""
        self._spans = spans
        self._upkeep = [margin * _UPKEEP * slot_price for margin in MARGINS]
        self._least = [margin * _LEAST * slot_price for margin in MARGINS]
        self._most = [margin * _MOST * slot_price for margin in MARGINS]
        self._balances = [0, on_trust * self._upkeep[1] or self._least[1], *self._least[2:]]
        self._ends: dict[int, End] = {}
        self.best = MARGINS[on_trust > 0]

    def note(self, mark: int, key: Key, floor: int, last: int, end: int, step: int) -> None:
        """A text ends at `end`. Points can be at `last`, and every `step` positions before it."""
        points = [point_before(end - margin, last, step) for margin in MARGINS]
        points = [point for point in points if point > floor]
        if not points:
            return
        tokens = key.data.cast("q")
        self._ends[mark] = End(floor, (*points,), (*[tokens[point - 1] for point in points],))
        if len(self._ends) > _MOST_ENDS:
            self._ends = dict(list(self._ends.items())[_MOST_ENDS // 2 :])
        if self._balances[1:] != self._least[1:]:
            moves = [point < last for point in points] + [True] * (len(MARGINS) - len(points))
            self._book([-cost * moved for cost, moved in zip(self._upkeep, moves, strict=True)])

    def raise_floor(self, mark: int, floor: int) -> None:
        """A point on the way to that end will be kept too, so a margin saves less."""
        if (end := self._ends.get(mark)) is not None:
            end.floor = floor

    def weigh(self, mark: int, key: Key, otherwise: int) -> None:
        """A request follows the one with that mark. Other points let it resume at `otherwise`."""
        end = self._ends.get(mark)
        if end is None or otherwise > end.points[0]:
            return
        tokens, points, shared = key.data.cast("q"), end.points, len(end.points)
        while shared and (point := points[shared - 1]) <= key.length:
            if tokens[point - 1] != end.tokens[shared - 1]:
                break
            shared -= 1
        if shared == len(points) or (self._spans and not shared):
            return  # every margin would have done as well as none
        saved = [0] * shared
        if self._spans:
            saved += [max(points[shared] - end.floor, 0)] * (len(MARGINS) - shared)
        else:
            saved += [max(point - end.floor, 0) for point in points[shared:]]
            saved += [saved[0]] * (len(MARGINS) - len(points))  # a margin that does not fit is none
        self._book([tokens_saved - saved[0] for tokens_saved in saved])

    def blame(self, lost: int, slots: int) -> None:
        """A full window pool has cost so many tokens. A request needs `slots` of it anyway."""
        self._book([-lost * margin / (slots + margin) for margin in MARGINS])

    def _book(self, gains: list[float]) -> None:
        sums = zip(self._balances, gains, self._least, strict=True)
        balances = [max(balance + gain, least) for balance, gain, least in sums]
        best = balances.index(max(balances))
        if balances[best] > self._most[best]:
            scale = self._most[best] / balances[best]
            balances = [balance * scale if balance > 0 else balance for balance in balances]
        self._balances, self.best = balances, MARGINS[best]
