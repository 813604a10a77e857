"""How many tokens a hash id stands for: as given, as stated, or as the lengths allow."""

from collections.abc import Callable

from unified_cache.traces import fields
from unified_cache.traces.trace import BLOCK_SIZE, Place, TraceError


def _within(sizes: range, least: int, most: int) -> range:
    return range(max(sizes.start, least), min(sizes.stop, most + 1))


class BlockSize:
    """The range of sizes that fit every request so far."""

    def __init__(self, given: int | None) -> None:
        self._least, self._most = (given, given) if given else (1, fields.LONGEST_TEXT)
        # The sizes that fit if every partial block has an id, and those that fit if none has.
        self._with_partial = self._without_partial = range(1, fields.LONGEST_TEXT + 1)
        self._source = "--block-size is" if given else "the requests before it allow"

    def state(self, place: Place, row: fields.Row) -> None:
        """Take the row's `block_size`, if it has one."""
        if row.get("block_size") is not None:
            size = fields.length(place, row, "block_size", least=1)
            if not self._narrow(size, size):
                raise TraceError(place, f"block_size is {size}, but {self._source} {self}.")

    def fit(self, place: Place, tokens: int, ids: int) -> None:
        """A partial last block may go with or without an id."""
        if ids > tokens:
            raise TraceError(place, f"hash_ids has {ids} ids for only {tokens} tokens.")
        least = tokens // (ids + 1) + 1
        most = (tokens - 1) // (ids - 1) if ids > 1 else self._most
        if self._narrow(least, most):
            self._with_partial = _within(
                self._with_partial, -(-tokens // ids) if ids else most + 1, most
            )
            self._without_partial = _within(
                self._without_partial, least, tokens // ids if ids else most
            )
            return
        if self._least == self._most:
            cause = f"{tokens} tokens make {-(-tokens // self._least)} blocks of {self}, but"
            raise TraceError(place, f"{cause} hash_ids has {ids}.")
        raise TraceError(
            place, f"{ids} hash_ids for {tokens} tokens fit no block size from {self}."
        )

    def settle(self, place: Place, warn: Callable[[Place, str], None]) -> int:
        # A writer treats all partial blocks alike, which rules out the neighbours of its size.
        alike = [sizes for sizes in (self._with_partial, self._without_partial) if sizes]
        if alike:
            self._narrow(min(sizes[0] for sizes in alike), max(sizes[-1] for sizes in alike))
        if self._least == self._most:
            return self._least
        doubt = f"the lengths allow any block size from {self}."
        if not self._least <= BLOCK_SIZE <= self._most:
            raise TraceError(place, f"{doubt} Give --block-size.")
        warn(place, f"{doubt} Taking Mooncake's {BLOCK_SIZE}; give --block-size if it is another.")
        return BLOCK_SIZE

    def _narrow(self, least: int, most: int) -> bool:
        least, most = max(least, self._least), min(most, self._most)
        if least <= most:
            self._least, self._most = least, most
        return least <= most

    def __str__(self) -> str:
        return str(self._least) if self._least == self._most else f"{self._least} to {self._most}"
