"""Learns whether a prompt's checkpoint should keep a margin to the prompt's end."""

# All in tokens. A few prompts get a margin before anything is known.
_AT_FIRST = 64
_LEAST, _MOST = -256, 1024
# Even one that no next turn minds takes a little memory, or on some releases a forward pass.
_UPKEEP = 4


class MarginGain:
    """What margins have lately saved, or would have, less what they have cost."""

    def __init__(self) -> None:
        self._tokens = _AT_FIRST

    def is_positive(self) -> bool:
        return self._tokens > 0

    def add(self, tokens: int) -> None:
        self._tokens = min(max(self._tokens + tokens, _LEAST), _MOST)

    def charge(self) -> None:
        """A margin is being kept."""
        if self._tokens > 0:
            self._tokens -= _UPKEEP
