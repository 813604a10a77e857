"""A run of tokens in the tree."""

from __future__ import annotations

from collections.abc import Hashable

from unified_cache.core.key import Key, Namespace
from unified_cache.core.record import Kind, Record
from unified_cache.core.slots import Slots


class Node:
    """The positions from `start` to `end` of every prefix that passes through it.

    Windows, states, protections and policies keep their own data, in tables keyed by the node.
    """

    __slots__ = (
        "accessed",
        "children",
        "end",
        "id",
        "kind",
        "kv",
        "locks",
        "namespace",
        "parent",
        "record",
        "resumable",
        "start",
        "tokens",
        "used",
    )

    def __init__(
        self,
        number: int,
        parent: Node | None,
        namespace: Namespace,
        start: int,
        end: int,
        tokens: bytes,
        kv: Slots,
    ) -> None:
        self.id = number
        self.parent: Node = parent  # type: ignore[assignment]  # walks stop at the root's end of 0
        self.children: dict[Hashable, Node] = {}
        self.namespace = namespace
        self.start = start
        self.end = end
        self.tokens = tokens
        self.kv = kv
        # Locks taken here, plus locked children. A lock thus climbs only until it meets another.
        self.locks = 0
        # Whether a request can resume at `end`, why, and that point's past.
        self.resumable = False
        self.kind = Kind.CHUNK_END
        self.record: Record | None = None
        # When the KV was last used. It is kept at the deepest node, and handed up when that goes.
        self.accessed = 0
        # When the snapshot (window and state) was taken or last really restored.
        self.used = 0

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.start}:{self.end})"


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
