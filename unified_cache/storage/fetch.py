"""Points on their way from the store to the host, each for one waiting request.

A fetch looks for the deepest point, and reads it once every rank has found the same. If a rank's
read fails, all look again above the damage. Ranks differ only in what their jobs report, and that
counts only after a vote.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import monotonic
from typing import NamedTuple

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Lock
from unified_cache.host.points import Payload
from unified_cache.host.tier import HostTier
from unified_cache.host.transfers import Event
from unified_cache.storage.catalog import Catalog
from unified_cache.storage.identity import weights
from unified_cache.storage.jobs import Lookup, Read, Target
from unified_cache.storage.pages import Lease
from unified_cache.storage.store import Store

_MOST_FETCHES = 1024
_MOST_READS_EACH = 4
# Of each host pool, for what is being read or waits for its request.
_MOST_SHARE = 1 / 2
# The host may lack a long prefix that the device has. A few more tokens do not repay reading it.
_MOST_READ_PER_TOKEN_GAINED = 16


class Vote(NamedTuple):
    """Ranks agree on the least of each."""

    is_done: int
    has_time: int
    depth: int
    negative_depth: int
    kv_depth: int
    ends_output: int = False


@dataclass(eq=False)
class Landing:
    """The host slots of a read."""

    anchor: Lock
    payload: Payload
    branch: Hashable
    """Where it leaves the host's tree."""
    fence: Event | None
    """A copy from the device that may still write to them."""
    is_submitted: bool = False
    reached: int = 0
    """How much KV every rank has read."""


@dataclass(eq=False)
class Fetch:
    target: Target | None
    """None once it is over."""
    hit: int
    """What the request had without it."""
    job: Lookup | Read | None = None
    depth: int = 0
    """Of the point that every rank has found."""
    kind: Kind = Kind.PROMPT_END
    kv_depth: int = 0
    has_met_damage: bool = False
    """Whether a read has failed. Where the store's KV ends is then no sign of a fork."""
    landing: Landing | None = None
    reads: int = 0
    share: float = 0
    deadline: float | None = None
    is_awaited: bool = False
    """Whether the scheduler would have admitted the request."""
    is_next: bool = False
    """Whether it would have while the fetch waited for room, and no other was being read."""
    is_ready: bool = False
    point: Node | None = None
    """What it has put on the host."""
    loaded: int = 0


class Fetches:
    def __init__(self, store: Store, catalog: Catalog, host: HostTier) -> None:
        self.by_request: dict[Hashable, Fetch] = {}
        self.active: dict[Fetch, None] = {}
        self._store = store
        self._options = store.options
        self._catalog = catalog
        self._host = host
        self._tier = host.tier
        self._landings: set[Hashable] = set()
        """The branch of each read that is under way."""

    # The scheduler's calls

    def begin(self, request: Hashable, key: Key, hit: int) -> None:
        self.end(request)
        page = self._tier.shape.page
        limit = key.length - key.length % page
        if limit - hit < self._options.threshold:
            return
        if len(self.by_request) >= _MOST_FETCHES:
            # Nothing tells us of every request that leaves the queue.
            over = next((each for each, f in self.by_request.items() if f.is_ready), None)
            if over is None:
                self._store.metrics.error("skipped")
                return
            self.end(over)
        key = Key.from_bytes(key.span(0, limit).tobytes(), key.namespace, 0)
        fetch = self.by_request[request] = Fetch(self._catalog.target(key, weights.current()), hit)
        self.active[fetch] = None
        self._look_up(fetch, limit)

    def is_ready(self, request: Hashable) -> bool:
        """The scheduler would admit the request now."""
        fetch = self.by_request.get(request)
        if fetch is None:
            return True
        if fetch.target is not None and fetch.job is None:
            fetch.is_next = not self._landings
        if fetch.target is not None and not fetch.is_awaited:
            fetch.is_awaited = True
            if self._options.policy == "best_effort":
                self._cut_short(fetch)
            elif self._options.policy == "timeout":
                tokens = fetch.target.key.length - fetch.hit
                fetch.deadline = monotonic() + self._options.timeout(tokens)
        return fetch.is_ready

    def end(self, request: Hashable) -> None:
        """The request has been admitted or aborted."""
        if (fetch := self.by_request.pop(request, None)) is not None:
            self._stop_job(fetch)
            self._give_up_landing(fetch)
            self.active.pop(fetch, None)
            if fetch.point is not None:
                self._tier.protections.add(fetch.point, Protection.QUEUED, -1)
                self._tier.reorder(fetch.point)

    def close(self) -> None:
        for request in list(self.by_request):
            self.end(request)

    # Each step

    def voters(self) -> list[Fetch]:
        return [fetch for fetch in self.active if fetch.job is not None or fetch.is_awaited]

    def vote(self, fetch: Fetch) -> Vote:
        job, landing = fetch.job, fetch.landing
        has_time = fetch.deadline is None or monotonic() < fetch.deadline
        if job is None:
            return Vote(False, has_time, 0, 0, 0)
        if landing is not None:
            self._submit_read(job, landing)
        is_done = job.is_done  # before its results, which come first
        if not is_done:
            self._store.readers.is_up()  # which fails the queue of a store that has stalled
            has_time = has_time and job.silence() < self._options.longest_silence
        if isinstance(job, Lookup):
            return Vote(is_done, has_time, job.depth, -job.depth, job.kv_depth, job.ends_output)
        return Vote(is_done, has_time, job.possible, 0, job.reached)

    def settle(self, voters: list[Fetch], agreed: Iterator[int]) -> None:
        for fetch in voters:
            vote = Vote(*islice(agreed, len(Vote._fields)))
            if fetch.landing is not None:
                fetch.landing.reached = vote.kv_depth
            if vote.is_done and fetch.landing is None:
                self._looked_up(fetch, vote)
            elif vote.is_done:
                self._has_read(fetch, vote.depth)
            if not vote.has_time and fetch in self.active:
                self._store.metrics.error("timeout")
                self._cut_short(fetch)
        self._start_reads()

    # Looking

    def _look_up(self, fetch: Fetch, most: int) -> None:
        assert fetch.target is not None
        least, fetch.depth = fetch.hit + self._options.threshold, 0
        if most < least:
            self._finish(fetch)
            return
        fetch.job = Lookup(fetch.target, fetch.hit, least, most)
        if fetch.target.fingerprint is None or self._store.is_clearing:
            fetch.job.is_done = True
        else:
            self._store.readers.submit(fetch.job)

    def _looked_up(self, fetch: Fetch, vote: Vote) -> None:
        fetch.job, fetch.kv_depth = None, max(fetch.kv_depth, vote.kv_depth)
        if vote.depth and vote.depth == -vote.negative_depth:
            fetch.depth = vote.depth
            fetch.kind = Kind.OUTPUT_END if vote.ends_output else Kind.PROMPT_END
        else:  # the least of the ranks' deepest points may be missing on another
            self._look_up(fetch, vote.depth)

    # Reading

    def _start_reads(self) -> None:
        found = [fetch for fetch in self.active if fetch.job is None]
        if not found:
            return
        taken = sum(fetch.share for fetch in self.by_request.values())
        has_room = True
        for fetch in found:
            # The points that take the room may be for requests that come later, or never.
            goes_first = fetch.is_next and not self._landings
            if has_room or goes_first:
                has_room &= self._start_read(fetch, 0 if goes_first else taken)
                taken += fetch.share
            if not has_room and fetch.job is None:  # that wait is not the store's fault
                fetch.is_awaited, fetch.deadline = False, None
            fetch.is_next = False

    def _start_read(self, fetch: Fetch, taken: float) -> bool:
        """Return False if it has to wait for room."""
        assert fetch.target is not None
        tier, key, depth = self._tier, fetch.target.key, fetch.depth
        node, start = tier.tree.descend(tier.tree.root, key, depth)
        is_there = start == depth and tier.match(key).depth >= depth
        if is_there or depth - start > (depth - fetch.hit) * _MOST_READ_PER_TOKEN_GAINED:
            self._finish(fetch)
            return True
        edge = key.namespace, key.span(start, start + tier.shape.page).tobytes()
        if start == node.end and (node, edge) in self._landings:
            return True  # another request is reading the same
        firsts = {FULL: start} if start < depth else {}
        firsts |= {pool: w.start_for(depth) for pool, w in enumerate(tier.windows, WINDOW)}
        firsts |= {STATE: depth - 1} if tier.shape.has_state else {}
        sizes = {pool: depth - first for pool, first in firsts.items()}
        capacity = self._host.transfers.host_capacity
        share = max(size / capacity[pool] for pool, size in sizes.items())
        if taken and taken + share > _MOST_SHARE:
            return False
        anchor = tier.lock(tier.tree.cut(node, start), False, ())
        if (payload := self._host.allocate(sizes)) is None:
            tier.unlock(anchor)
            if not taken:
                self._store.metrics.error("skipped")
                self._finish(fetch)
            return not taken
        slots = payload.by_pool()
        lease = Lease(self._catalog.pages, {p: (first, slots[p]) for p, first in firsts.items()})
        fetch.job = Read(fetch.target, lease, start, depth)
        branch = anchor.node, edge
        fetch.landing = Landing(anchor, payload, branch, self._host.transfers.last_write())
        fetch.reads, fetch.share = fetch.reads + 1, share
        self._landings.add(branch)
        self._submit_read(fetch.job, fetch.landing)
        return True

    def _submit_read(self, job: Lookup | Read, landing: Landing) -> None:
        if not landing.is_submitted and (landing.fence is None or landing.fence.query()):
            landing.is_submitted = True
            self._store.readers.submit(job)

    def _has_read(self, fetch: Fetch, possible: int) -> None:
        fetch.has_met_damage |= possible != fetch.depth
        if possible == fetch.depth:
            self._land(fetch, fetch.depth)
        elif self._tier.shape.resumes_anywhere or fetch.reads == _MOST_READS_EACH:
            self._cut_short(fetch)
        else:
            self._stop_job(fetch)
            self._give_up_landing(fetch)
            self._look_up(fetch, possible)

    # Ending

    def _cut_short(self, fetch: Fetch) -> None:
        """Plain KV is of use as far as it has come."""
        landing = fetch.landing
        has_gained = landing and landing.reached > max(fetch.hit, landing.anchor.node.end)
        if landing and has_gained and self._tier.shape.resumes_anywhere:
            self._land(fetch, landing.reached)
            return
        self._stop_job(fetch)
        self._give_up_landing(fetch)
        self._finish(fetch)

    def _land(self, fetch: Fetch, depth: int) -> None:
        assert fetch.landing is not None and fetch.target is not None
        self._stop_job(fetch)
        (landing, fetch.landing), key = (fetch.landing, None), fetch.target.key
        fetch.target, fetch.loaded = None, depth - fetch.hit
        del self.active[fetch]
        self._landings.discard(landing.branch)
        arrived = partial(setattr, fetch, "is_ready", True)
        fetch.point = self._host.receive(
            landing.anchor.node, key, depth, fetch.kind, landing.payload, arrived
        )
        self._tier.protections.add(fetch.point, Protection.QUEUED)
        self._tier.unlock(landing.anchor)

    def _finish(self, fetch: Fetch) -> None:
        fetch.target, fetch.depth, fetch.is_ready = None, 0, True
        del self.active[fetch]

    def _stop_job(self, fetch: Fetch) -> None:
        if fetch.job is not None:
            self._store.readers.cancel(fetch.job)
            fetch.job = None

    def _give_up_landing(self, fetch: Fetch) -> None:
        if (landing := fetch.landing) is not None:
            fetch.landing, fetch.share = None, 0
            self._landings.discard(landing.branch)
            for pool, slots in landing.payload.by_pool().items():
                self._tier.components[pool].backlog.add(slots, len(slots))
            self._tier.unlock(landing.anchor)
