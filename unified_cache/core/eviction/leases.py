"""How long a privilege, such as a priority or a `retain`, lasts without being used.

No fixed time can tell a paused agent from a client that has left. So a lease runs down by what the
privileges cost other requests: the tokens that those compute again after an eviction, as a part of
what the tier holds, times the part of the tier that is privileged.

For example, retained prompts fill half of a pool of 4,000 tokens. Once others have recomputed 2,000
tokens, the cost is 2,000 / 4,000 * 1/2, and the prompts that nobody has come back for lapse. Among
one-off prompts, which lose nothing to them, they last some 60 times as long.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.tree import Tree

T = TypeVar("T")

# The cost at which a lease lapses: that of a first turn, and that of a prefix that has been reused.
_FIRST_LEASE, _PROVEN_LEASE = 1 / 4, 4
# A token that seems new may have been forgotten by the history, so it costs a little too.
_NEW_TOKEN_COST = 1 / 128
# Many leases can end together, and no admission may stall.
_MOST_AT_ONCE = 32


class Leases(Generic[T]):
    def __init__(self) -> None:
        self._cost = 0.0
        # Each with the cost at which it lapses, soonest first.
        self._first: OrderedDict[T, float] = OrderedDict()
        self._proven: OrderedDict[T, float] = OrderedDict()

    def renew(self, holder: T, is_proven: bool) -> None:
        self.end(holder)
        if is_proven:
            self._proven[holder] = self._cost + _PROVEN_LEASE
        else:
            self._first[holder] = self._cost + _FIRST_LEASE

    def is_proven(self, holder: T) -> bool:
        return holder in self._proven

    def end(self, holder: T) -> None:
        self._first.pop(holder, None)
        self._proven.pop(holder, None)

    def charge(self, attempt: Attempt, tree: Tree, tokens: int, nodes: int) -> list[T]:
        """Count what a request has lost while priorities or hints kept `tokens` and `nodes` of the
        tree from eviction. Return the holders whose leases have lapsed.
        """
        self._cost += _NEW_TOKEN_COST * _part(tree, attempt.length - attempt.hit, 0)
        if lost := attempt.lost_to_eviction:
            self._cost += _part(tree, lost, 1) * _part(tree, tokens, nodes)
        lapsed: list[T] = []
        for ends in self._first, self._proven:
            while ends and len(lapsed) < _MOST_AT_ONCE and next(iter(ends.values())) <= self._cost:
                lapsed.append(ends.popitem(last=False)[0])
        return lapsed


def _part(tree: Tree, tokens: int, nodes: int) -> float:
    """Their fraction of the tree: by tokens for KV or by nodes for snapshots, whichever is more."""
    return min(max(tokens / tree.size, nodes / tree.count), 1) if tree.count else 0
