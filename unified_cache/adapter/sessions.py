"""Session radix caching: what an open session has stored is evicted last."""

from itertools import count
from typing import Any

from unified_cache.core.node import Node
from unified_cache.core.tier import Tier

# Outweighs the wish of a queued request.
_SESSION_SHIELD = 2


class RadixSessions:
    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._counter = count(1)
        # A session that is closed and opened again must not inherit requests still in flight.
        self._generations: dict[str, int] = {}
        self._points: dict[str, list[Node]] = {}

    def open(self, session_id: str) -> int:
        self._generations[session_id] = next(self._counter)
        return self._generations[session_id]

    def generation(self, session_id: str) -> int:
        return self._generations.get(session_id) or self.open(session_id)

    def close(self, session_id: str) -> None:
        self._generations.pop(session_id, None)
        for point in self._points.pop(session_id, ()):
            self._unshield(point)

    def finished(self, req: Any, node: Node) -> None:
        """Move the session's shield down to the point where its latest turn ended."""
        session_id = req.session_id
        if session_id is None and req.session is not None:
            session_id = req.session.session_id
        generation = self._generations.get(session_id)
        while not node.resumable:
            node = node.parent
        if generation is None or generation != req.session_generation or not node.end:
            return
        node.shield += _SESSION_SHIELD
        points = [node]
        for point in self._points.get(session_id, ()):
            if point.resumable and not _leads_to(point, node):
                points.append(point)
            else:
                self._unshield(point)
        self._points[session_id] = points

    def _unshield(self, point: Node) -> None:
        point.shield -= _SESSION_SHIELD
        self._tier.reorder(point)


def _leads_to(point: Node, node: Node) -> bool:
    while node.end > point.end:
        node = node.parent
    return node is point
