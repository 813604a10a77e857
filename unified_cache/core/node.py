"""A run of tokens in the tree."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec import field

from unified_cache.core.key import Key, Namespace
from unified_cache.core.record import Kind, Record
from unified_cache.core.slots import Slots
from unified_cache.core.untracked import Untracked


class Node(Untracked):
    """The positions from `start` to `end` of every prefix that passes through it.

    Windows, protections and policies keep their own data, in tables keyed by the node.
    """

    id: int
    parent: Node
    """The root has None, which no walk reaches: they stop at its end of 0."""
    namespace: Namespace
    start: int
    end: int
    tokens: bytes
    kv: Slots
    children: dict[Hashable, Node] = field(default_factory=dict)
    state: Slots | None = None
    shortcut: Shortcut | None = None
    unspanned: int = 0
    """About how many nodes, from this one up, have no shortcut."""
    locks: int = 0
    """Those taken here, plus locked children. A lock thus climbs only until it meets another."""

    # Whether a request can resume at `end`, why, and that point's past.
    resumable: bool = False
    kind: Kind = Kind.CHUNK_END
    record: Record | None = None

    accessed: int = 0
    """When the KV was last used. It is kept at the deepest node, and handed up when that goes."""
    used: int = 0
    """When the snapshot (window and state) was taken or last really restored."""

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.start}:{self.end})"


class Shortcut(Untracked):
    """A copy of the tokens and KV of several nodes in a row. Only the last one counts its locks."""

    first: Node
    last: Node
    tokens: bytes
    kv: Slots


def previous_point(node: Node) -> Node:
    """Where a request would resume if the node's own resume point were gone."""
    node = node.parent
    while not node.resumable:
        node = node.parent
    return node


def nearest_point(node: Node) -> Node:
    return node if node.resumable else previous_point(node)


def key_of(node: Node, start: int = 0) -> Key:
    """The tokens down to the node, from `start` at the latest."""
    namespace, pieces, reached = node.namespace, [], node.end
    while node.end > start:
        pieces.append(node.tokens)
        reached, node = node.start, node.parent
    return Key.from_bytes(b"".join(reversed(pieces)), namespace, reached)
