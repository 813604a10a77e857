"""The line in which cold requests wait while the cache is thrashing.

Left alone, the scheduler admits cold prompts until running requests pin all memory. Each finished
turn is then evicted before its client returns, and nothing hits. So warm requests go first, and the
first in line is admitted only when it leaves room for those who will return.

It never waits while nothing runs. And it goes first of all, room or not, once 64 requests have
passed it, or fewer whose prompts add up to the size of the memory.

Nor may long replies keep it waiting. Each cold prefill earns the others about as much decoding as
it takes itself. Once they have spent that, the first in line no longer waits for room.

Only token counts and the order of the queue decide, and every rank has the same.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

from unified_cache.admission.thrashing import Thrashing
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.node import Record
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.request import Req, notes_of
from unified_cache.metrics.holds import ROOM, Holds

MOST_PASSES = 64
# A chunk of prefill takes about as long as this many decode steps, within a factor of four.
_STEPS_PER_CHUNK = 32
_PRIORITY = attrgetter("priority")


class Line:
    def __init__(
        self,
        *,
        device: Tier,
        room: int,
        chunk: int,
        request_tokens: int,
        priority_sign: int,
        look_ahead: Callable[[Req], int | None],
        preview: Callable[[Req], Attempt | None],
        holds: Holds,
    ) -> None:
        """`request_tokens` is what a running request's windows and states take of the FULL tokens'
        memory. `priority_sign` is 1 if high priorities go first, -1 if low ones do, and 0 if they
        do not count. `look_ahead` tells how much of a prompt would hit, if that is known yet.
        `preview` also tells what it has lost, and changes nothing.
        """
        self.thrashing = Thrashing(room)
        self._tree = device.tree
        self._room = room
        self._request_tokens = request_tokens
        self._priority_sign = priority_sign
        self._look_ahead = look_ahead
        self._preview = preview
        self._holds = holds
        self._members: dict[Req, None] = {}
        self._tokens = 0
        self._step_tokens = chunk / _STEPS_PER_CHUNK
        self._credit = 0.0
        """For how much longer the line may be held, in tokens of prefill."""
        self._timer: tuple[Req, int] | None = None
        """A request that was running when the line was last held, and its length then."""
        self._unreported: dict[Req, None] = {}
        self._previewed: Req | None = None
        self._missed: deque[Record] = deque(maxlen=MOST_PASSES)
        """The last resume points whose loss was counted in the queue."""
        self._queue: list[Req] = []
        """As `order` last left it."""
        self._has_changed = False
        self._passed: dict[int | None, int] = {}
        """For each priority in the line: the tokens of those who have passed its first."""

    def __contains__(self, req: Req) -> bool:
        return req in self._members

    def __len__(self) -> int:
        return len(self._members)

    def order(self, queue: list[Req], may_reorder: bool) -> None:
        """Put cold arrivals in the line, and the line behind the others of the same priority."""
        if queue and not self.thrashing.is_on:
            self._count_early(queue[-1], len(queue))
        if not self.thrashing.is_on:
            self._queue = []
            if self._members:  # they keep their turns, in case the thrashing has only paused
                self._keep_only(set(queue))
                self._reorder(queue, may_reorder)
            return
        if queue == self._queue and not self._has_changed:
            return
        known = set(self._queue)
        self._keep_only(set(queue))
        for req in queue:
            if req not in known and may_wait(req) and (hit := self._look_ahead(req)) is not None:
                self.note_hit(req, hit)
        self._reorder(queue, may_reorder)
        self._queue, self._has_changed = queue.copy(), False

    def _reorder(self, queue: list[Req], may_reorder: bool) -> None:
        if self._members and may_reorder:
            classes = groupby(queue, _PRIORITY) if self._priority_sign else [(None, queue)]
            queue[:] = [req for _, each in classes for req in self._in_turn(list(each))]

    def _count_early(self, last: Req, waiting: int) -> None:
        """Behind prompts for half the memory, a request's miss would show only minutes later."""
        is_long = waiting > 1 and 2 * waiting * len(last.origin_input_ids) >= self._room
        if not is_long or last is self._previewed or not may_wait(last):
            return
        if (notes := notes_of(last)).counted_loss is None and (found := self._preview(last)):
            self._previewed = last
            if found.lost_to_eviction and found.origin is not None:
                if found.origin in self._missed:  # only the first will compute a shared prefix
                    return
                self._missed.append(found.origin)
            self.thrashing.count(notes, found)

    def clear(self) -> None:
        self._queue, self._previewed = [], None
        self._keep_only(set())

    def _keep_only(self, queued: set[Req]) -> None:
        """Nothing tells the cache that a request has been aborted in the queue."""
        for req in [req for req in self._members if req not in queued]:
            self._leave(req)

    def _in_turn(self, reqs: list[Req]) -> list[Req]:
        """They all have one priority."""
        members = self._members
        line = list(members)
        if self._priority_sign:
            line = [req for req in line if req.priority == reqs[0].priority]
        due = int(self._is_due(reqs[0]))
        if not self.thrashing.is_on:
            first = line[:due]
            return first + [req for req in reqs if req not in first]
        return line[:due] + [req for req in reqs if req not in members] + line[due:]

    def _class_of(self, req: Req) -> int | None:
        return req.priority if self._priority_sign else None

    def _is_due(self, req: Req) -> bool:
        """Whether the first in line of the request's priority must go next."""
        return self._passed.get(self._class_of(req), 0) >= self._room

    def _weight(self, req: Req) -> int:
        return max(req.seqlen, -(-self._room // MOST_PASSES))

    def falls_due(self, req: Req, batch: Sequence[Req]) -> bool:
        """Whether the first in line has become due in this round, so that `req` must not pass."""
        own = self._class_of(req)
        if (passed := self._passed.get(own)) is None:
            return False
        has_grown = False
        for other in batch:
            if self._class_of(other) == own and notes_of(other).misses is None:
                has_grown = other not in self._members
                passed = passed + self._weight(other) if has_grown else 0
        return has_grown and passed >= self._room

    def note_hit(self, req: Req, hit: int) -> None:
        """A request joins the line or leaves it, as its latest match has found it."""
        if not self.thrashing.is_cold(len(req.origin_input_ids), hit):
            self._leave(req)
        elif req not in self._members:
            self._members[req], self._has_changed = None, True
            self._passed.setdefault(self._class_of(req), 0)
            self._tokens += len(req.origin_input_ids)
            self._unreported[req] = None

    def _leave(self, req: Req) -> None:
        if req in self._members:
            del self._members[req]
            self._unreported.pop(req, None)
            self._tokens -= len(req.origin_input_ids)
            self._has_changed = True
            self._holds.left(req)
            if (own := self._class_of(req)) not in map(self._class_of, self._members):
                del self._passed[own]
            if not self._members:
                self._credit, self._timer = 0, None

    def has_room_for(self, req: Req, running: Sequence[Req], batch: Sequence[Req]) -> bool:
        """`batch` has those that this round has admitted so far."""
        self._spend_credit(running)
        is_spent = self._credit + req.seqlen - req.prefix_len <= 0
        if (is_spent or self._is_due(req)) and not any(map(self.__contains__, batch)):
            return True
        sign, pinned, rivals = self._priority_sign, self._tree.locked, 0
        for other in (*running, *batch):
            if sign and sign * ((other.priority or 0) - (req.priority or 0)) < 0:
                pinned -= other.kv.cache_protected_len  # nobody waits for a lower priority
            elif not other.finished():
                pinned += other.seqlen - other.kv.cache_protected_len + self._request_tokens
                rivals += 1
        needed = req.seqlen - req.prefix_len + self._request_tokens
        return not rivals or pinned + needed <= self.thrashing.most_pinned(self._tokens)

    def _spend_credit(self, running: Sequence[Req]) -> None:
        """One request is timed to its end, since a pipeline shows another microbatch each round."""
        timer = running[0] if running else None
        if self._timer is not None:
            last, length = self._timer
            self._credit -= (last.seqlen - length) * self._step_tokens
            if last.lock is not None and not last.finished():
                timer = last
        self._timer = None if timer is None else (timer, timer.seqlen)

    def held(self) -> None:
        """All who are in line now have been held back."""
        for req in self._unreported:
            if req.lock is None:  # or it is in this round's batch
                self._holds.began(req, ROOM)
        self._unreported.clear()

    def admitted(self, req: Req) -> None:
        if (own := self._class_of(req)) not in self._passed:
            return
        if req in self._members:
            self._passed[own] = 0
            self._credit = min(max(self._credit + req.seqlen - req.prefix_len, 0), self._room)
            self._leave(req)
        else:
            self._passed[own] += self._weight(req)
            self._has_changed |= self._is_due(req)
            self.held()


def may_wait(req: Req) -> bool:
    """A retracted request has begun its reply, and a session's turn has its KV in the session."""
    return not req.output_ids and req.session is None
