"""What the workers have lately learned of the store. It saves calls, and never decides a hit."""

import threading
from itertools import islice
from time import monotonic
from typing import TypeVar

from unified_cache.core.stored import Prefix, StoredObject

T = TypeVar("T")

# A store evicts the oldest first, which is the head of a long conversation.
_TRUSTED_SECONDS = 60
_MOST_ENTRIES = 1 << 16


class Ledger:
    """Its keys are the hashes of blocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # When the KV down to a block was seen to be whole.
        self._whole: dict[bytes, float] = {}
        # Where a request computes what the store may have had. Some of that may be why it could
        # not be fetched, so its write checks what it would otherwise pass over.
        self._doubted: dict[bytes, None] = {}

    def doubt(self, prefix: Prefix, start: int) -> None:
        """A request lacks the key from `start` on."""
        hashes = prefix.hashes[start // prefix.block :]
        with self._lock:
            self._doubted = _newest(self._doubted)
            self._doubted.update(dict.fromkeys(hashes))
            for digest in hashes[1:]:
                self._whole.pop(digest, None)

    def is_doubted(self, stored: StoredObject) -> bool:
        return stored.place in self._doubted

    def note_sound(self, prefix: Prefix, start: int, depth: int) -> None:
        """A point has been read or checked. Its last block may hold other points too."""
        with self._lock:
            for digest in prefix.hashes[start // prefix.block : depth // prefix.block]:
                self._doubted.pop(digest, None)

    def whole_depth(self, prefix: Prefix, depth: int) -> tuple[int, float]:
        """How much of the KV down to `depth` is known to be stored, and since when."""
        now = monotonic()
        with self._lock:
            for number in range(depth // prefix.block, 0, -1):
                since = self._whole.get(prefix.hashes[number])
                if since is not None and now - since < _TRUSTED_SECONDS:
                    return number * prefix.block, since
        return 0, now

    def note_whole(self, prefix: Prefix, start: int, depth: int, since: float) -> None:
        hashes = prefix.hashes[start // prefix.block + 1 : depth // prefix.block + 1]
        with self._lock:
            self._whole = _newest(self._whole)
            self._whole.update(dict.fromkeys(hashes, since))

    def forget(self) -> None:
        """The store may have lost anything."""
        with self._lock:
            self._whole.clear()


def _newest(table: dict[bytes, T]) -> dict[bytes, T]:
    if len(table) <= _MOST_ENTRIES:
        return table
    return dict(islice(table.items(), len(table) - _MOST_ENTRIES // 2, None))
