"""The radix tree of FULL KV: its shape, its locks and its size.

Each node has a run of tokens and their slots. After the prompts ABCD and ABXY, the root has the
child AB, with the children CD and XY. A node is split where a prompt leaves it, and two are merged
when the upper one is no longer a resume point or a branch.

A conversation keeps a node for every turn. A *shortcut* spans 32 such nodes with one copy of their
tokens and slots, so that a match or a lock passes them in one step.
"""

from collections.abc import Hashable, Iterator
from itertools import count

from unified_cache.core.tree.key import TOKEN_BYTES, Key
from unified_cache.core.tree.node import Meter, Node, Shortcut
from unified_cache.core.tree.slots import FULL, NO_SLOTS, Backlog, Borrowed, Join, Slots, untracked

_NODES = 32
# The latest turns are where requests resume and fork, which would undo a shortcut.
_LEFT_OUT = 8


def build_shortcut(node: Node, join: Join) -> None:
    """Span the nodes some way above a new leaf, if enough of them have no shortcut yet."""
    node.unspanned = node.parent.unspanned + 1
    if node.unspanned < _LEFT_OUT + _NODES:
        return
    node.unspanned -= _LEFT_OUT  # if this fails, when to try again
    path = [node]
    while len(path) < _LEFT_OUT + _NODES:
        below, node = node, node.parent
        # A side branch or two is a turn's unused output. More make it a prefix that many share.
        if not node.end or node.shortcut is not None or len(node.children) > 3:
            return
        has_own_lock = len(path) > _LEFT_OUT and node.locks != min(below.locks, 1)
        if has_own_lock or (len(path) >= _LEFT_OUT and isinstance(node.kv, Borrowed)):
            return
        path.append(node)
    path[0].unspanned = _LEFT_OUT
    nodes = path[: _LEFT_OUT - 1 : -1]
    tokens, kv = b"".join(each.tokens for each in nodes), join([each.kv for each in nodes])
    shortcut = Shortcut(nodes[0], nodes[-1], tokens, kv)
    for each in nodes:
        each.shortcut = shortcut
    for each in nodes[:-1]:
        each.locks = 0


def undo_shortcut(member: Node) -> None:
    """Call before changing a node's tokens or KV, or going by its count of locks."""
    if (shortcut := member.shortcut) is not None:
        node = shortcut.last
        node.shortcut = None
        while node is not shortcut.first:
            node = node.parent
            node.shortcut, node.locks = None, min(shortcut.last.locks, 1)


def is_locked(node: Node) -> bool:
    return (node if node.shortcut is None else node.shortcut.last).locks > 0


class TreeObserver:
    """Keeps data of its own for nodes. A node's end never moves, so handles stay valid."""

    def appended(self, leaf: Node) -> None:
        """A leaf has joined the tree."""

    def split(self, upper: Node, lower: Node) -> None:
        """The head of `lower` has become the new node `upper`."""

    def merging(self, upper: Node, lower: Node) -> None:
        """`upper` is about to become the head of `lower`."""

    def removing(self, leaf: Node) -> None:
        """A leaf is about to go."""

    def retiring(self, node: Node) -> None:
        """After `merging` or `removing`: the node has left the tree, but still knows its parent."""


class Tree:
    """Every boundary is a multiple of `page`."""

    def __init__(self, page: int, join: Join) -> None:
        self.page = page
        self.join = join
        self.observers: list[TreeObserver] = []
        self.size = 0
        self.locked = 0
        self.count = 0
        """Of the nodes, but for the root."""
        self.borrowed = 0
        """How much of `size` has no slots here."""
        self.backlog = Backlog()
        self.meter: Meter | None = None
        self._numbers = count()
        self.root = Node(next(self._numbers), None, (), 0, 0, b"", NO_SLOTS)  # type: ignore[arg-type]
        self.root.resumable = True

    def __del__(self) -> None:
        """Nodes are untracked, so the cycles between them must be broken."""
        for node in list(self.nodes()):
            self._unlink(node)
        self.root.children.clear()

    def descend(self, node: Node, key: Key, limit: int) -> tuple[Node, int]:
        """Follow the key from `node`. Return the last node entered and the depth matched."""
        data, page_bytes = key.data, self.page * TOKEN_BYTES
        limit -= limit % self.page
        at = (node.end - key.start) * TOKEN_BYTES
        while node.end < limit and (children := node.children):
            if len(children) == 1 and node.end:  # a conversation's chain, which needs no look-up
                (child,) = children.values()
            else:
                first_page = data[at : at + page_bytes].tobytes()
                edge = first_page if node.end else (key.namespace, first_page)
                if edge not in children:
                    break
                child = children[edge]
            if (shortcut := child.shortcut) is not None and child is shortcut.first:
                end = at + len(shortcut.tokens)
                if shortcut.last.end <= limit and shortcut.tokens.startswith(data[at:end]):
                    node, at = shortcut.last, end
                    continue
            start, at = at, at + len(child.tokens)
            if child.end > limit or not child.tokens.startswith(data[start:at]):
                if not child.tokens.startswith(data[start : start + page_bytes]):
                    break
                return child, self._shared_depth(child, key, min(child.end, limit))
            node = child
        return node, node.end

    def _shared_depth(self, node: Node, key: Key, limit: int) -> int:
        """Bisect with memory comparisons, which together read the node at most twice."""
        page, equal, unsure = self.page, node.start + self.page, limit
        while equal < unsure:
            middle = unsure - (unsure - equal) // page // 2 * page
            if node.tokens.startswith(key.span(equal, middle), (equal - node.start) * TOKEN_BYTES):
                equal = middle
            else:
                unsure = middle - page
        return equal

    def append(self, parent: Node, key: Key, end: int, kv: Slots) -> Node:
        tokens, kv = key.span(parent.end, end).tobytes(), untracked(kv, self.count)
        leaf = Node(next(self._numbers), parent, key.namespace, parent.end, end, tokens, kv)
        self._link(leaf)
        self.count += 1
        self.size += end - leaf.start
        if isinstance(kv, Borrowed):
            self.borrowed += end - leaf.start
        elif self.meter is not None:
            self.meter(FULL, leaf, end - leaf.start)
        build_shortcut(leaf, self.join)
        for observer in self.observers:
            observer.appended(leaf)
        return leaf

    def cut(self, node: Node, depth: int) -> Node:
        """Return the node that ends at `depth`, splitting `node` if it reaches further."""
        if depth == node.end:
            return node
        undo_shortcut(node)
        at = depth - node.start
        head, tail = node.tokens[: at * TOKEN_BYTES], node.tokens[at * TOKEN_BYTES :]
        # The head outlives the tail, so as a view it would keep the tail's memory.
        kv = node.kv[:at] if isinstance(node.kv, Borrowed) else self.join([node.kv[:at]])
        kv, rest = untracked(kv, self.count), untracked(node.kv[at:], self.count)
        self.count += 1
        upper = Node(next(self._numbers), node.parent, node.namespace, node.start, depth, head, kv)
        upper.locks = min(node.locks, 1)
        upper.accessed, upper.used, upper.unspanned = node.accessed, node.used, node.unspanned
        self._link(upper)
        node.parent, node.start, node.tokens, node.kv = upper, depth, tail, rest
        self._link(node)
        for observer in self.observers:
            observer.split(upper, node)
        return upper

    def merge(self, upper: Node, lower: Node) -> None:
        """Fold a node that holds no lock of its own into its only child. Neither has a shortcut."""
        for observer in self.observers:
            observer.merging(upper, lower)
        lower.parent, lower.start = upper.parent, upper.start
        lower.tokens = upper.tokens + lower.tokens
        lower.kv = untracked(self.join([upper.kv, lower.kv]), self.count)
        self._link(lower)
        self._retire(upper)

    def remove(self, leaf: Node) -> None:
        """Unlink an unlocked leaf, and give up its KV."""
        undo_shortcut(leaf)
        for observer in self.observers:
            observer.removing(leaf)
        if isinstance(leaf.kv, Borrowed):
            self.borrowed -= leaf.end - leaf.start
        else:
            self._give_up(leaf)
        del leaf.parent.children[self.edge(leaf)]
        self.size -= leaf.end - leaf.start
        self._retire(leaf)

    def give_up_kv(self, node: Node) -> None:
        """The node stays, and borrows its KV."""
        self._give_up(node)
        node.kv = Borrowed(node.end - node.start)
        self.borrowed += node.end - node.start

    def take_kv(self, node: Node, kv: Slots) -> None:
        node.kv = untracked(kv, self.count)
        self.borrowed -= node.end - node.start
        if self.meter is not None:
            self.meter(FULL, node, node.end - node.start)

    def lock(self, node: Node) -> None:
        while node.end:
            if node.shortcut is not None and node is not node.shortcut.last:
                undo_shortcut(node)
            node.locks += 1
            if node.locks > 1:
                return
            top = node if node.shortcut is None else node.shortcut.first
            self.locked += node.end - top.start
            node = top.parent

    def unlock(self, node: Node) -> None:
        while node.end:
            node.locks -= 1
            if node.locks:
                return
            top = node if node.shortcut is None else node.shortcut.first
            self.locked -= node.end - top.start
            node = top.parent

    def pieces(self, node: Node, start: int = 0) -> list[Slots]:
        """The KV from `start` to the node's end, in order."""
        pieces = []
        while node.end > start:
            shortcut = node.shortcut
            if shortcut is not None and node is shortcut.last and shortcut.first.start >= start:
                pieces.append(shortcut.kv)
                node = shortcut.first
            else:
                pieces.append(node.kv if node.start >= start else node.kv[start - node.start :])
            node = node.parent
        pieces.reverse()
        return pieces

    def nodes(self) -> Iterator[Node]:
        """Every node but the root, parents first."""
        stack = list(self.root.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())

    def edge(self, node: Node) -> Hashable:
        """What the node is called among its parent's children."""
        first_page = node.tokens[: self.page * TOKEN_BYTES]
        return first_page if node.start else (node.namespace, first_page)

    def _give_up(self, node: Node) -> None:
        self.backlog.add(node.kv, node.end - node.start)
        if self.meter is not None:
            self.meter(FULL, node, node.start - node.end)

    def _link(self, node: Node) -> None:
        node.parent.children[self.edge(node)] = node

    def _retire(self, node: Node) -> None:
        self.count -= 1
        if node.accessed > node.parent.accessed:
            node.parent.accessed = node.accessed
        for observer in self.observers:
            observer.retiring(node)
        self._unlink(node)

    def _unlink(self, node: Node) -> None:
        """Stale heap entries and finished requests may hold on to the node for a while."""
        node.parent, node.shortcut, node.kv, node.tokens = self.root, None, NO_SLOTS, b""
        node.children.clear()
