"""Radix sessions, whose prefixes are evicted last."""

from itertools import count

from unified_cache.core.eviction.queue import Protection
from unified_cache.core.tree.node import Node, key_of, nearest_point
from unified_cache.core.tree.tier import Tier


class RadixSessions:
    def __init__(self, device: Tier, host: Tier | None = None) -> None:
        self._counter = count(1)
        # A session that is closed and opened again must not inherit requests still in flight.
        self._generations: dict[str, int] = {}
        self._host = None if host is None else _SessionPoints(host, None)
        self._device = _SessionPoints(device, self._host)

    def open(self, session_id: str) -> int:
        self._generations[session_id] = next(self._counter)
        return self._generations[session_id]

    def generation(self, session_id: str) -> int:
        return self._generations.get(session_id) or self.open(session_id)

    def close(self, session_id: str) -> None:
        self._generations.pop(session_id, None)
        self._device.close(session_id)
        if self._host is not None:
            self._host.close(session_id)

    def advance(self, session_id: str, generation: int | None, node: Node) -> None:
        """A turn of the session has finished, and is cached down to `node`."""
        if generation is not None and self._generations.get(session_id) == generation:
            self._device.advance(session_id, nearest_point(node))

    def dropping(self, tier: Tier, point: Node, _: int | None) -> None:
        for points in self._device, self._host:
            if points is not None and points.tier is tier:
                points.recede(point)


class _SessionPoints:
    """A session protects the point where each of its branches ends in one tier.

    If that is dropped, it protects the point above, and the copy in the tier below.
    """

    def __init__(self, tier: Tier, below: "_SessionPoints | None") -> None:
        self.tier = tier
        self._below = below
        self._points: dict[str, list[Node]] = {}
        self._sessions: dict[Node, list[str]] = {}

    def advance(self, session_id: str, point: Node) -> None:
        above = point
        while above.end:
            above = above.parent
            if session_id in self._sessions.get(above, ()):
                self._let_go(session_id, above)
        self._protect(session_id, point)

    def close(self, session_id: str) -> None:
        for point in tuple(self._points.get(session_id, ())):
            self._let_go(session_id, point)
        self._points.pop(session_id, None)

    def recede(self, point: Node) -> None:
        for session_id in tuple(self._sessions.get(point, ())):
            self._let_go(session_id, point)
            anywhere = self.tier.shape.resumes_anywhere
            self._protect(session_id, point.parent if anywhere else nearest_point(point.parent))
            if self._below is not None:
                self._below.inherit(session_id, point)

    def inherit(self, session_id: str, original: Node) -> None:
        """Protect this tier's copy of a device point, or else the nearest point before it."""
        self.advance(session_id, self.tier.point_at(self.tier.match(key_of(original))))

    def _protect(self, session_id: str, point: Node) -> None:
        if point.end and session_id not in self._sessions.get(point, ()):
            self._sessions.setdefault(point, []).append(session_id)
            self._points.setdefault(session_id, []).append(point)
            self.tier.protections.add(point, Protection.SESSION)

    def _let_go(self, session_id: str, point: Node) -> None:
        self._points[session_id].remove(point)
        self._sessions[point].remove(session_id)
        if not self._sessions[point]:
            del self._sessions[point]
        self.tier.protections.add(point, Protection.SESSION, -1)
        self.tier.reorder(point)
