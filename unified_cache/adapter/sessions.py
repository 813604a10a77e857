"""Radix sessions, whose prefixes are evicted last, and the end of a streaming session's turn."""

from itertools import count
from typing import Any

from sglang.srt.runtime_context import get_spec

from unified_cache.adapter.pools import Pools
from unified_cache.core.key import Key
from unified_cache.core.node import Node
from unified_cache.core.tier import Tier

# Outweighs the wish of a queued request.
_SESSION_SHIELD = 2


def end_streaming_turn(sessions: Any, req: Any, pools: Pools) -> bool:
    """Leave a request's row to its streaming session, if it has one. Return whether it did."""
    kv, computed = req.kv, req.kv.kv_committed_len
    session_id = req.session.session_id
    if not req.finished() and (slot := sessions.borrowed_slot(req)) is not None:
        # The scheduler counts on the row of a request that it retracts or preempts. And with
        # overlap, its state is a step past its last token. So it goes as any request's does.
        sessions.find_active_slot(req)  # this ends the turn if it is being aborted
        del sessions.slots[session_id]
        req.lock = slot.lock
        return False
    if not sessions.try_cache_finished_req(req):
        return False
    if not pools.shape.has_state:
        # SGLang counts the turn's last token as computed whenever it has a slot. Under
        # speculation that slot may hold a rejected guess, and the draft's KV looks one token on.
        valid = min(computed, kv.kv_committed_len - pools.bigram)
        kv.kv_committed_len = max(valid, kv.cache_protected_len)
    elif get_spec().speculative_algorithm and not hasattr(sessions, "_resumes_from_checkpoint"):
        # The working state is not at the turn's end, and before 1.0 a session can resume from no
        # other. So the next turn matches the tree, like a first one.
        sessions.release_session(session_id)
    elif pools.settle_replay(sessions.slots[session_id]):
        # The next turn's prefill would not see the steps that are still in ReplaySSM's ring.
        sessions.release_session(session_id)
    return True


class RadixSessions:
    def __init__(self, device: Tier, host: Tier | None) -> None:
        """Build it after the host tier, which must hear first of what the device drops."""
        self._counter = count(1)
        # A session that is closed and opened again must not inherit requests still in flight.
        self._generations: dict[str, int] = {}
        self._host = None if host is None else _Holds(host, None)
        self._device = _Holds(device, self._host)

    def open(self, session_id: str) -> int:
        self._generations[session_id] = next(self._counter)
        return self._generations[session_id]

    def generation(self, session_id: str) -> int:
        return self._generations.get(session_id) or self.open(session_id)

    def close(self, session_id: str) -> None:
        self._generations.pop(session_id, None)
        self._device.release(session_id)
        if self._host is not None:
            self._host.release(session_id)

    def finished(self, req: Any, node: Node) -> None:
        session_id = req.session_id
        if session_id is None and req.session is not None:
            session_id = req.session.session_id
        generation = self._generations.get(session_id)
        if generation is not None and generation == req.session_generation:
            self._device.advance(session_id, _point_at_or_above(node))


class _Holds:
    """A session holds the point where each of its branches ends in one tier.

    If that is dropped, it holds the point above, and the copy in the tier below.
    """

    def __init__(self, tier: Tier, below: "_Holds | None") -> None:
        self._tier = tier
        self._below = below
        self._points: dict[str, list[Node]] = {}
        self._holders: dict[Node, list[str]] = {}
        tier.on_drop.append(self._recede)

    def advance(self, session_id: str, point: Node) -> None:
        above = point
        while above.end:
            above = above.parent
            if session_id in self._holders.get(above, ()):
                self._let_go(session_id, above)
        self._hold(session_id, point)

    def release(self, session_id: str) -> None:
        for point in tuple(self._points.get(session_id, ())):
            self._let_go(session_id, point)
        self._points.pop(session_id, None)

    def _recede(self, point: Node, _: int | None) -> None:
        for session_id in tuple(self._holders.get(point, ())):
            self._let_go(session_id, point)
            anywhere = self._tier.shape.resumes_anywhere
            self._hold(session_id, point.parent if anywhere else _point_at_or_above(point.parent))
            if self._below is not None:
                self._below.inherit(session_id, point)

    def inherit(self, session_id: str, original: Node) -> None:
        """Hold our copy of a point of the tier above, or the nearest that leads to it."""
        self.advance(session_id, self._tier.match(_key_of(original))[0])

    def _hold(self, session_id: str, point: Node) -> None:
        if point.end and session_id not in self._holders.get(point, ()):
            self._holders.setdefault(point, []).append(session_id)
            self._points.setdefault(session_id, []).append(point)
            point.shield += _SESSION_SHIELD

    def _let_go(self, session_id: str, point: Node) -> None:
        self._points[session_id].remove(point)
        self._holders[point].remove(session_id)
        if not self._holders[point]:
            del self._holders[point]
        point.shield -= _SESSION_SHIELD
        self._tier.reorder(point)


def _point_at_or_above(node: Node) -> Node:
    while not node.resumable:
        node = node.parent
    return node


def _key_of(node: Node) -> Key:
    namespace, pieces = node.namespace, []
    while node.end:
        pieces.append(node.tokens)
        node = node.parent
    return Key.from_bytes(b"".join(reversed(pieces)), namespace, 0)
