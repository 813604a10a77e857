"""Radix sessions, whose prefixes are evicted last."""

from itertools import count

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.node import Node, key_of, nearest_point
from unified_cache.core.tree.tier import Tier
from unified_cache.engine.request import Req


class RadixSessions:
    def __init__(self, device: Tier, host: Tier | None = None) -> None:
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

    def checkpointed(self, req: Req) -> None:
        if not req.finished() or req.finished_reason.to_json()["type"] == "abort":
            return
        session_id = req.session_id
        if session_id is None and req.session is not None:
            session_id = req.session.session_id
        if session_id is None or session_id not in self._generations:
            return
        if self._generations[session_id] == req.session_generation:
            self._device.advance(session_id, nearest_point(req.last_node))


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
            self._hold(session_id, point.parent if anywhere else nearest_point(point.parent))
            if self._below is not None:
                self._below.inherit(session_id, point)

    def inherit(self, session_id: str, original: Node) -> None:
        """Hold our copy of a point of the tier above, or the nearest that leads to it."""
        self.advance(session_id, self._tier.point_at(self._tier.match(key_of(original))))

    def _hold(self, session_id: str, point: Node) -> None:
        if point.end and session_id not in self._holders.get(point, ()):
            self._holders.setdefault(point, []).append(session_id)
            self._points.setdefault(session_id, []).append(point)
            self._tier.protections.add(point, Protection.SESSION)

    def _let_go(self, session_id: str, point: Node) -> None:
        self._points[session_id].remove(point)
        self._holders[point].remove(session_id)
        if not self._holders[point]:
            del self._holders[point]
        self._tier.protections.add(point, Protection.SESSION, -1)
        self._tier.reorder(point)
