"""What the cache counts for the operator. The counts outlast a flush, and steer nothing."""

from collections import Counter
from dataclasses import dataclass, field

HINT_OUTCOMES = (
    *("retained", "released", "checkpoint", "refused", "disabled", "unknown", "malformed"),
    *("cut_short", "lapsed"),  # what becomes of some that were retained
)


@dataclass(slots=True)
class Counters:
    pruned: int = 0
    """Tokens freed because they no longer led to a resume point."""
    no_room: int = 0
    """Checkpoints that were due, but lacked a free state slot, a whole window, or a row that
    continues from the request's lock."""
    declined: int = 0
    """Checkpoints that the policy did not want."""
    hints: Counter[str] = field(default_factory=Counter)
    """By their outcome."""
