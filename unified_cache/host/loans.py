"""Lets the host's tree stand on KV that only the device has, so that no token takes room twice.

A *borrowed* node of the host has no KV slots. It lies within one node of the device, its *lender*,
whose KV must be copied to it before that node goes.
"""

from collections.abc import Callable

from unified_cache.core.tree.node import Node, key_of
from unified_cache.core.tree.slots import Borrowed, Slots
from unified_cache.core.tree.tree import Tree, TreeObserver, is_locked, undo_shortcut


class Loans(TreeObserver):
    """It observes the device. `recall` is given a lender that is going, and its borrowers."""

    def __init__(
        self, device: Tree, host: Tree, recall: Callable[[Node, list[Node]], None]
    ) -> None:
        self.borrowers: dict[Node, list[Node]] = {}
        """For each lender, shallowest first."""
        self.lenders: dict[Node, Node] = {}
        self._host = host
        self._recall = recall
        # Nodes of the device to which the host probably has KV of its own, oldest first.
        self._doubled: dict[Node, None] = {}
        device.observers.append(self)
        host.observers.append(_Borrowers(self))

    def lend(self, lender: Node, borrower: Node, start: int) -> None:
        """Both paths have the same tokens. The host borrows what lies between `start` and the
        borrower's end, and gives up the slots that it has there, unless a copy is using them.
        """
        while borrower.end > start:
            while lender.start >= borrower.end:
                lender = lender.parent
            has_slots = not isinstance(borrower.kv, Borrowed)
            if borrower not in self.lenders and not (has_slots and is_locked(borrower)):
                if lender.start > borrower.start:
                    self._host.cut(borrower, lender.start)
                if has_slots:
                    undo_shortcut(borrower)
                    self._host.give_up_kv(borrower)
                self.lenders[borrower] = lender
                loans = self.borrowers.setdefault(lender, [])
                loans.append(borrower)
                loans.sort(key=lambda node: node.end)
            borrower = borrower.parent

    def repay(self, borrowers: list[Node], slots: Slots) -> None:
        """`slots` are the host's own, for these nodes in turn."""
        for node in borrowers:
            length = node.end - node.start
            self._host.take_kv(node, slots[:length])
            slots = slots[length:]

    def recall_all(self) -> None:
        while self.borrowers:
            self.removing(next(iter(self.borrowers)))
        self._doubled.clear()

    def note_doubled(self, node: Node) -> None:
        self._doubled[node] = None

    def reclaim(self, size: int) -> None:
        """Shrink the host's own KV towards `size` by borrowing what the device has too."""
        host = self._host
        while self._doubled and host.size - host.borrowed > size:
            del self._doubled[lender := next(iter(self._doubled))]
            shared = host.cut(*host.descend(host.root, key_of(lender), lender.end))
            self.lend(lender, shared, 0)

    def split(self, upper: Node, lower: Node) -> None:
        for borrower in list(self.borrowers.get(lower, ())):
            if borrower.start < upper.end < borrower.end:
                self._host.cut(borrower, upper.end)
        for borrower in self.borrowers.pop(lower, ()):
            lender = self.lenders[borrower] = upper if borrower.end <= upper.end else lower
            self.borrowers.setdefault(lender, []).append(borrower)

    def merging(self, upper: Node, lower: Node) -> None:
        if loans := self.borrowers.pop(upper, None):
            self.lenders.update(dict.fromkeys(loans, lower))
            self.borrowers[lower] = loans + self.borrowers.get(lower, [])
        if self._doubled.pop(upper, True) is None:
            self._doubled[lower] = None

    def removing(self, leaf: Node) -> None:
        self._doubled.pop(leaf, None)
        if loans := self.borrowers.pop(leaf, None):
            for borrower in loans:
                del self.lenders[borrower]
            self._recall(leaf, loans)


class _Borrowers(TreeObserver):
    """Keeps the loans in step with the host's tree, which merges no borrowed node."""

    def __init__(self, loans: Loans) -> None:
        self._lenders, self._borrowers = loans.lenders, loans.borrowers

    def split(self, upper: Node, lower: Node) -> None:
        if (lender := self._lenders.get(lower)) is not None:
            self._lenders[upper] = lender
            loans = self._borrowers[lender]
            loans.insert(loans.index(lower), upper)

    def removing(self, leaf: Node) -> None:
        if (lender := self._lenders.pop(leaf, None)) is not None:
            self._borrowers[lender].remove(leaf)
            if not self._borrowers[lender]:
                del self._borrowers[lender]
