"""A request's tokens as the tree sees them."""

from array import array
from collections.abc import Sequence

import numpy as np

TOKEN_BYTES = 8

Namespace = tuple[str | int | None, ...]
"""Prefixes are shared only within one namespace."""


class Key:
    """One 64-bit token for each cacheable position, compared as memory.

    It borrows the caller's array, which cannot grow meanwhile, so never keep a key.
    """

    __slots__ = ("data", "length", "namespace", "start")

    def __init__(
        self,
        tokens: Sequence[int],
        namespace: Namespace = (),
        limit: int | None = None,
        bigram: bool = False,
    ) -> None:
        if not isinstance(tokens, array) or tokens.typecode != "q":
            tokens = array("q", tokens)
        length = len(tokens)
        self.length = length if limit is None or limit > length else limit
        self.data = memoryview(tokens).cast("B")
        self.namespace = namespace
        self.start = 0
        if bigram and self.length:
            # A position that also depends on the next token is named by that token alone, once
            # the first token has moved into the namespace.
            self.namespace = (*namespace, tokens[0])
            self.data = self.data[TOKEN_BYTES:]
            self.length -= 1

    @classmethod
    def from_bytes(cls, data: bytes, namespace: Namespace, start: int) -> "Key":
        """A key that lacks its first `start` positions, for walks that begin past them."""
        key = cls((), namespace)
        key.data, key.start, key.length = memoryview(data), start, start + len(data) // TOKEN_BYTES
        return key

    def span(self, start: int, end: int) -> memoryview:
        return self.data[(start - self.start) * TOKEN_BYTES : (end - self.start) * TOKEN_BYTES]

    def shared_with(self, other: "Key", most: int) -> int:
        """How many of their first positions two whole keys have alike, up to `most`."""
        length = min(self.length, other.length, most)
        if not length or self.namespace != other.namespace:
            return 0
        ours, theirs = (np.frombuffer(key.data, np.int64, length) for key in (self, other))
        differs = ours != theirs
        first = int(differs.argmax())
        return first if differs[first] else length
