"""A run of tokens in the tree, the record of its past, and the walks up from one."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from enum import IntEnum

from msgspec import field

from unified_cache.core.tree.key import Key, Namespace
from unified_cache.core.tree.slots import Slots, Untracked


class Kind(IntEnum):
    """Why a resume point is where it is."""

    CHUNK_END = 0
    PROMPT_END = 1
    OUTPUT_END = 2
    FORK = 3


class Record(Untracked):
    """What the history knows of a resume point. It outlives the slots, as a ghost does in ARC."""

    depth: int
    kind: Kind
    block_hash: int
    """Of the whole blocks before the point, which a request that resumes here need not hash."""
    reuses: int = 0
    lost_to: int | None = None
    """The pool that was short when the point was last evicted."""
    turn: int = 0
    margin_depth: int = 0
    """For the end of a text that has a margin: where that begins."""
    policy_data: object = None
    """These two are the policy's. They are here so that they are forgotten with the record."""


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
    """Locks taken here, plus locked children. A lock thus climbs only until it meets another."""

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


Meter = Callable[[int, Node, int], None]
"""Told a pool, a node, and how many slots of that pool the node has gained."""


def own_path(node: Node, hit: int, made: Container[Record] = ()) -> Iterator[Node]:
    """The nodes from `node` up, as far as only one conversation has used their points.

    Its last request resumed at `hit`, and has `made` some points that nobody else has reached.
    """
    sent_output_back = False
    while node.end:
        if node.resumable and (record := node.record) is not None and record not in made:
            # Only a conversation's own client has its output. Anyone may have its first prompt.
            sent_output_back |= node.kind == Kind.OUTPUT_END
            is_a_turn = record.turn or (sent_output_back and node.kind != Kind.FORK)
            if node.end > hit or record.reuses > 1 or not is_a_turn:
                return
        yield node
        node = node.parent


def is_unanswered_reply(node: Node) -> bool:
    is_used = node.children or (node.record is not None and node.record.reuses)
    return node.kind == Kind.OUTPUT_END and not is_used
