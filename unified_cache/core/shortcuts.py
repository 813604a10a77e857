"""Lets a walk along a long conversation pass many of its turns in one step."""

from unified_cache.core.node import Node, Shortcut
from unified_cache.core.slots import Borrowed, Join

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
