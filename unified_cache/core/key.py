"""A request's tokens as the tree sees them."""

from array import array
from collections.abc import Sequence

TOKEN_BYTES = 8

Namespace = tuple[str | int | None, ...]
"""Prefixes are shared only within one namespace."""


class Key:
    """One 64-bit token for each cacheable position, compared as memory.

    It borrows the caller's array, which cannot grow meanwhile, so never keep a key.
    """

    __slots__ = ("data", "length", "namespace")

    def __init__(
        self,
        tokens: Sequence[int],
        namespace: Namespace = (),
        limit: int | None = None,
        bigram: bool = False,
    ) -> None:
        if not isinstance(tokens, array) or tokens.typecode != "q":
            tokens = array("q", tokens)
        self.length = len(tokens) if limit is None else min(limit, len(tokens))
        self.data = memoryview(tokens).cast("B")
        self.namespace = namespace
        if bigram and self.length:
            # A position that also depends on the next token is named by that token alone, once
            # the first token has moved into the namespace.
            self.namespace = (*namespace, tokens[0])
            self.data = self.data[TOKEN_BYTES:]
            self.length -= 1

    def span(self, start: int, end: int) -> memoryview:
        return self.data[start * TOKEN_BYTES : end * TOKEN_BYTES]
