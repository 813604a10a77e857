"""Who is held back in the queue, why and for how long. These clocks steer nothing."""

import logging
from collections import deque
from time import monotonic

from unified_cache.engine.request import Req, RequestNotes, notes_of

logger = logging.getLogger(__name__)

ROOM, PREFIX = range(2)
CAUSES = "room", "shared_prefix"
"""Their names in metrics and explanations."""

_LONG_SECONDS = 30
_QUIET_SECONDS = 600
_MOST_UNPUBLISHED = 1 << 14


class Holds:
    def __init__(self, warns: bool) -> None:
        self.in_line = 0
        """How many are being held for room."""
        self.ended: deque[tuple[int, float]] = deque(maxlen=_MOST_UNPUBLISHED)
        """The cause and the seconds of each hold that is yet to be published."""
        self.warns = warns
        self._quiet_until = 0.0

    def began(self, req: Req, cause: int) -> None:
        """A hold lasts until the admission. One for room is the longer, so that cause stands."""
        notes = notes_of(req)
        if notes.held_for is None:
            notes.held_for, notes.held_since = cause, monotonic()
        if cause == ROOM:
            notes.held_for, notes.is_in_line = ROOM, True
            self.in_line += 1

    def left(self, req: Req) -> None:
        """The request is no longer in the line."""
        notes = notes_of(req)
        self.in_line -= notes.is_in_line
        notes.is_in_line = False

    def admitted(self, notes: RequestNotes) -> None:
        if notes.held_for is None:
            return
        now = monotonic()
        notes.held_seconds = seconds = now - notes.held_since
        self.ended.append((notes.held_for, seconds))
        is_long = notes.held_for == ROOM and seconds >= _LONG_SECONDS
        if is_long and self.warns and now >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            logger.warning(
                "unified-cache: this server is over capacity. A request was held back for %.0f"
                " seconds and %d more are waiting, since the active conversations do not fit in"
                " memory together. Add a replica or a host tier, or send fewer at a time.",
                seconds,
                self.in_line,
            )
