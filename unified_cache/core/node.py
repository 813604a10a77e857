"""A run of tokens in the tree, and the names that the whole core shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unified_cache.core.history import Record
    from unified_cache.core.key import Namespace

Slots = Any
"""Indices into a pool. They may live on a device: the core slices and joins them, never reads."""
Join = Callable[[list[Slots]], Slots]
"""Concatenates slots into new memory."""

# Pools are numbered. A model with several window pools continues from WINDOW.
FULL, STATE, WINDOW = range(3)


class Kind(IntEnum):
    """Why a resume point is where it is."""

    CHUNK_END = 0
    PROMPT_END = 1
    OUTPUT_END = 2
    FORK = 3


class Node:
    """The positions from `start` to `end` of every prefix that passes through it."""

    __slots__ = (
        "accessed",
        "children",
        "credit",
        "deepest",
        "edge",
        "end",
        "hits",
        "id",
        "kind",
        "kv",
        "locks",
        "namespace",
        "parent",
        "priority",
        "record",
        "restores",
        "resumable",
        "shield",
        "start",
        "tokens",
        "used",
        "watch",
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
        self.edge: Hashable = None
        self.children: dict[Hashable, Node] = {}
        self.namespace = namespace
        self.start = start
        self.end = end
        self.tokens = tokens
        self.kv = kv
        # Locks taken here, plus locked children. A lock thus climbs only until it meets another.
        self.locks = 0
        # Whether a request can resume at `end`.
        self.resumable = False

        # What policies go by. The first four describe the KV, which every request below shares:
        # they are kept at the deepest node and handed up when it goes.
        self.accessed = 0
        self.hits = 0
        self.priority = 0
        self.deepest = 0
        # When the snapshot (window and state) was taken or last really restored.
        self.used = 0
        self.restores = 0
        self.credit = 0.0
        self.watch: Any = None
        self.kind = Kind.CHUNK_END
        self.record: Record | None = None
        # Nodes that queued requests or open sessions need go last, whatever the policy says.
        self.shield = 0

    def take_stats(self, twin: Node) -> None:
        """Take over what policies know of the same resume point in another tier."""
        self.accessed, self.used = max(self.accessed, twin.accessed), max(self.used, twin.used)
        self.hits, self.restores = max(self.hits, twin.hits), max(self.restores, twin.restores)
        self.priority, self.deepest, self.credit = twin.priority, twin.deepest, twin.credit
        self.kind, self.record = twin.kind, twin.record

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.start}:{self.end})"
