"""What a worker does. A job shares nothing with the scheduler but its own fields and its lease."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import TypeVar

from unified_cache.core.tree.key import Key
from unified_cache.storage.format import Layout, Prefix, StoredObject
from unified_cache.storage.objects import Objects, RefusedError
from unified_cache.storage.pages import CancelledError, Lease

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


_CLEAR_ATTEMPTS = 3
_BLOCKS_TRIED_AFTER_A_GAP = 4


@dataclass(frozen=True)
class Target:
    """One key in one store."""

    objects: Objects
    ledger: Ledger
    layout: Layout
    fingerprint: str | None
    """None while this rank cannot tell whose KV it has."""
    key: Key

    def prefix(self) -> Prefix:
        assert self.fingerprint is not None
        return Prefix(self.layout, self.fingerprint, self.key)


class Job:
    operation: str

    def __init__(self, lease: Lease | None = None) -> None:
        self.lease = lease
        self.is_done = False
        self.is_cancelled = False
        self.heard_at: float | None = None
        """When it started, or the store last answered it."""
        self.slowest_answer = 0.0

    def cancel(self) -> None:
        """On return it will touch no slot again."""
        self.is_cancelled = True
        if self.lease is not None:
            self.lease.end()

    def silence(self) -> float:
        return 0 if self.heard_at is None else monotonic() - self.heard_at

    def run(self) -> None:
        raise NotImplementedError

    def _answered(self) -> None:
        self.slowest_answer = max(self.slowest_answer, self.silence())
        self.heard_at = monotonic()
        if self.is_cancelled:
            raise CancelledError


class Lookup(Job):
    """Finds the deepest point from `least` to `most`, for a request that has up to `hit`."""

    operation = "lookup"

    def __init__(self, target: Target, hit: int, least: int, most: int) -> None:
        super().__init__()
        self.depth = 0
        self.kv_depth = 0
        """How deep FULL KV alone matches, or 0 if it ends at a hole."""
        self.ends_output = False
        self._target = target
        self._hit, self._least, self._most = hit, least, most

    def run(self) -> None:
        prefix, page = self._target.prefix(), self._target.layout.page
        block, marked = prefix.block, None
        self._target.ledger.doubt(prefix, self._hit)
        self.kv_depth, reach = self._match_kv(prefix)
        depth = min(self._most - self._most % page, reach + block - page)
        while depth >= self._least:
            needs = prefix.snapshot(depth) or list(prefix.kv(depth - block, depth))
            if depth % block and marked != depth // block:
                marked = depth // block
                needs.append(prefix.marker(depth))
            # Most depths have no point, which the last object shows by itself.
            missing = self._first_missing(needs[-1:]) or self._first_missing(needs[-2::-1])
            if missing is None:
                if not prefix.layout.resumes_anywhere:
                    self.ends_output = self._exists(prefix.output_marker(depth))
                self.depth = depth
                break
            depth = missing.spares
        if self.kv_depth > max(self.depth, self._hit) and self._goes_on_after(prefix, reach):
            self.kv_depth = 0  # the store has lost a block there, which is no fork

    def _goes_on_after(self, prefix: Prefix, gap: int) -> bool:
        """Whether the store has any of the next few blocks after the one that is missing."""
        later = prefix.kv(gap + prefix.block, self._most)
        return any(map(self._exists, islice(later, _BLOCKS_TRIED_AFTER_A_GAP)))

    def _match_kv(self, prefix: Prefix) -> tuple[int, int]:
        """How deep it is known to be stored, and how deep it may be. Blocks are written in order,
        so this bisects. A read finds any hole.
        """
        block = prefix.block
        starts = range((self._least - 1) // block * block, self._most - block + 1, block)

        def is_missing(start: int) -> bool:
            return not self._exists(next(prefix.kv(start, start + block)))

        count = 0  # most prompts are new, which one call settles
        if starts and not is_missing(starts[0]):
            count = bisect_left(starts, True, lo=1, key=is_missing)
        reach = starts.start + count * block
        return reach if count else 0, reach

    def _exists(self, stored: StoredObject) -> bool:
        return self._first_missing([stored]) is None

    def _first_missing(self, wanted: Iterable[StoredObject]) -> StoredObject | None:
        objects = self._target.objects
        for batch in objects.batches(wanted):
            found = objects.exist(batch)
            self._answered()
            if not all(found):
                return batch[found.index(False)]
        return None


class Read(Job):
    """Fills slots with a point, and with its KV from `start` on."""

    operation = "read"

    def __init__(self, target: Target, lease: Lease, start: int, depth: int) -> None:
        super().__init__(lease)
        self.reached = start
        """The KV down to here has arrived."""
        self.possible = 0
        """The point's depth if it has arrived whole. Otherwise the deepest that is worth a try."""
        self._target = target
        self._depth = depth

    def run(self) -> None:
        prefix, depth, lease = self._target.prefix(), self._depth, self.lease
        assert lease is not None
        start = self.reached
        kv, snapshot = list(prefix.kv(start, depth)), prefix.snapshot(depth)
        # Any part of plain KV is of use. With a snapshot, its loss should show before the rest.
        parts = (kv, snapshot) if prefix.layout.resumes_anywhere else (snapshot, kv)
        for part in parts:
            for batch in self._target.objects.batches(part, lease.pages):
                count = self._target.objects.read(batch, lease)
                if count and part is kv:
                    self.reached = batch[count - 1].runs[0].end
                if count < len(batch):
                    self._target.ledger.doubt(prefix, self.reached)
                    self.possible = batch[count].spares
                    self._answered()
                    return
                self._answered()
        self._target.ledger.note_sound(prefix, start, depth)
        self.reached = self.possible = depth


class Write(Job):
    """Stores what the points at these depths lack. A point's own object comes last."""

    operation = "write"

    def __init__(
        self, target: Target, lease: Lease, depths: Sequence[int], ends_output: bool
    ) -> None:
        super().__init__(lease)
        self._target = target
        self._depths = depths
        self._ends_output = ends_output

    def run(self) -> None:
        prefix, ledger, depth = self._target.prefix(), self._target.ledger, max(self._depths)
        start, since = ledger.whole_depth(prefix, depth)
        last = next(prefix.kv(start - prefix.block, start)) if start else None
        if last is not None and not self._target.objects.exist([last])[0]:
            ledger.forget()
            start, since = ledger.whole_depth(prefix, depth)
        self._put(prefix.kv(start, depth))
        ledger.note_whole(prefix, start, depth, since)
        if self._ends_output and not prefix.layout.resumes_anywhere:
            self._put([prefix.output_marker(depth)])
        for each in self._depths:
            markers = [prefix.marker(each)] if each % prefix.block else []
            objects = markers + prefix.snapshot(each)
            self._put(objects[:-1])
            self._put(objects[-1:])
        ledger.note_sound(prefix, start, depth)

    def _put(self, objects: Iterable[StoredObject]) -> None:
        target, lease = self._target, self.lease
        assert lease is not None
        ours = (stored for stored in objects if not (stored.is_shared and target.layout.rank))
        for batch in target.objects.batches(ours, lease.pages):
            target.objects.write(batch, lease, target.ledger.is_doubted)
            self._answered()


class Clear(Job):
    operation = "clear"

    def __init__(self, clear: Callable[[], bool], ledger: Ledger) -> None:
        super().__init__()
        self.has_cleared = False
        self._clear = clear
        self._ledger = ledger

    def run(self) -> None:
        self._ledger.forget()
        # Ranks that share a folder trip over each other's removals.
        if not any(self._clear() for _ in range(_CLEAR_ATTEMPTS)):
            raise RefusedError("the store could not be cleared")
        self.has_cleared = True
