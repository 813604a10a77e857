"""Notices when the traffic has become another kind, of which the old evidence says nothing."""

_RECENT = 96
_SETTLED = 1024
# Chance alone moves a share of 96 requests by about 0.05.
_SHIFT = 0.35


class Shifts:
    """Watches the share of requests that continue a conversation."""

    def __init__(self) -> None:
        self._usual = 0.0
        self._evidence = 0
        self._requests = self._follow_ups = 0

    def shifted(self, follows_up: bool) -> bool:
        """Call once for each admission."""
        self._requests += 1
        self._follow_ups += follows_up
        if self._requests < _RECENT:
            return False
        recent = self._follow_ups / _RECENT
        self._requests = self._follow_ups = 0
        # The first requests of any traffic continue nothing, so the share needs time to settle.
        if self._evidence >= 3 * _RECENT and abs(recent - self._usual) > _SHIFT:
            self._evidence = 0
            return True
        self._evidence = min(self._evidence + _RECENT, _SETTLED)
        self._usual += (recent - self._usual) * _RECENT / self._evidence
        return False
