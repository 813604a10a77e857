"""Chooses which of the host's points are worth storing, and follows their writes."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

from unified_cache.core.eviction.priorities import Priorities
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.history.usage import Usage
from unified_cache.core.tree.node import Kind, Node, key_of, previous_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Lock
from unified_cache.engine.pools import concatenate
from unified_cache.host.tier import HostTier
from unified_cache.host.transfers import Event
from unified_cache.storage.catalog import Catalog
from unified_cache.storage.identity.weights import Provenance, Weights
from unified_cache.storage.jobs import Write
from unified_cache.storage.pages import Lease
from unified_cache.storage.store import Store

# Few prompts part near any one chunk's end, so those may add only this much to the KV's bytes.
_KV_PER_CHUNK_END_BYTE = 16
# A store may lose a fork that is in daily use here, and nothing else would write it again.
_RENEW_AFTER_TICKS = 1024
_MOST_POINTS = 4096


class Selection:
    """Decides which points to write. One that it passes over is written if a request uses it."""

    def __init__(self, catalog: Catalog, usage: Usage, write: Callable[[Node], None]) -> None:
        self._catalog = catalog
        self._usage = usage
        self._write = write
        self._due: OrderedDict[Node, int] = OrderedDict()
        """From when on a use of the point has it written."""

    def saved(self, point: Node, attempt: Attempt | None) -> None:
        if self._is_worth_it(point, attempt):
            self._take(point)
        else:
            self._remember(point, 0)

    def used(self, point: Node) -> None:
        due = self._due.get(point)
        if due is not None and due <= self._usage.clock:
            self._take(point)

    def _is_worth_it(self, point: Node, attempt: Attempt | None) -> bool:
        if attempt is None or self._catalog.layout.resumes_anywhere:
            return True
        if point.kind == Kind.CHUNK_END:
            spacing = self._catalog.snapshot_tokens * _KV_PER_CHUNK_END_BYTE + 1
            return point.end // spacing > previous_point(point).end // spacing
        if point.kind != Kind.PROMPT_END or attempt.is_breakpoint(point.end):
            return True
        if point.state is not None and 0 < attempt.margin_depth < point.end:
            return False  # it is one step past the margin's state
        # A client that has sent one output back will resume from the end of the next one too.
        return not attempt.resumes_output

    def _take(self, point: Node) -> None:
        self._due.pop(point, None)
        if point.kind == Kind.FORK:
            self._remember(point, self._usage.clock + _RENEW_AFTER_TICKS)
        self._write(point)

    def _remember(self, point: Node, due: int) -> None:
        self._due[point] = due
        if len(self._due) > _MOST_POINTS:
            self._due.popitem(last=False)


_MOST_WRITES = 256
_MOST_LOCKED = 1 / 2


class Backup(NamedTuple):
    job: Write
    lock: Lock


class Backups:
    """Writes under way. Every rank queues the same, and unlocks each when all have finished it."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        host: HostTier,
        provenance: Provenance,
        priorities: Priorities,
    ) -> None:
        self.queue: deque[Backup] = deque()
        self._store = store
        self._catalog = catalog
        self._host = host
        self._tier = host.tier
        self._provenance = provenance
        self._priorities = priorities
        self._new: list[Write] = []
        self._arriving: deque[tuple[Event | None, list[Write]]] = deque()

    def offer(self, point: Node) -> None:
        if point.end >= self._store.options.threshold:
            self._provenance.follow(is_empty=False)
            if self._provenance.weights is not None and self._has_room(point):
                self._add(point, self._provenance.weights)
            else:
                self._store.metrics.error("skipped")

    def _has_room(self, point: Node) -> bool:
        """A slow store must leave the host tier room to work, and the highest priority its turn."""
        parts, share = self._tier.components, 1 / 2 if self._priorities.is_outranked(point) else 1
        locked, capacity = share * _MOST_LOCKED, self._host.transfers.host_capacity
        return not self.queue or (
            len(self.queue) < share * _MOST_WRITES
            and all(parts[pool].locked < size * locked for pool, size in capacity.items())
        )

    def _add(self, point: Node, computed_with: Weights) -> None:
        tier, depth = self._tier, point.end
        starts = [window.claimed_from[point] for window in tier.windows]
        slots = {FULL: (0, concatenate(tier.tree.pieces(point)))}
        for pool, (window, start) in enumerate(zip(tier.windows, starts, strict=True), WINDOW):
            slots[pool] = start, concatenate(window.pieces(point, start, depth))
        depths = {depth}
        if point.state is not None:
            slots[STATE] = depth - 1, point.state
        elif starts and point.kind == Kind.PROMPT_END and all(starts):
            # Its windows reach back far enough for a request that lacks the prompt's margin.
            depths.add(max(s + w.length for s, w in zip(starts, tier.windows, strict=True)))
        target = self._catalog.target(key_of(point), computed_with)
        job = Write(
            target, Lease(self._catalog.pages, slots), sorted(depths), point.kind == Kind.OUTPUT_END
        )
        self.queue.append(Backup(job, tier.lock(point, window_starts=starts or None)))
        if target.fingerprint is None:  # the other ranks may have one, so it is queued all the same
            self._store.drop(job)
        else:
            self._new.append(job)

    def start(self) -> None:
        """Hand the workers what has reached the host."""
        if self._new:
            self._arriving.append((self._host.transfers.last_write(), self._new))
            self._new = []
        while self._arriving and ((event := self._arriving[0][0]) is None or event.query()):
            for job in self._arriving.popleft()[1]:
                if not job.is_done:
                    self._store.writers.submit(job)

    def finished(self) -> int:
        """How many this rank is done with. A write that has stalled must not keep its slots."""
        writers = self._store.writers
        for count, (job, _) in enumerate(self.queue):
            if not job.is_done:
                if writers.is_up() or job.heard_at is None:
                    return count
                self._store.drop(job)
        return len(self.queue)

    def unlock(self, count: int) -> None:
        for _ in range(count):
            self._tier.unlock(self.queue.popleft().lock)

    def drop_all(self) -> None:
        for job, _ in self.queue:
            self._store.drop(job)
        self.unlock(len(self.queue))

    def close(self) -> None:
        """No write reads a slot after this."""
        self.start()
        for _, jobs in self._arriving:
            for job in jobs:
                self._store.drop(job)
        self._store.take_over([job for job, _ in self.queue])
        self.unlock(len(self.queue))
