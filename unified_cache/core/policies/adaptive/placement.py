"""Which checkpoints `adaptive` takes. It skips none while the pools have room.

- A chunk's end. While windows or states are short, it must outrank the last victim. Each one that
  is skipped adds to what the next would save, so those taken are evenly spaced.
- A fork. Where it and the prompt's end compete for one state, the likelier to be used gets it.
- A margin. A chat template often renders a prompt's last tokens differently in the next turn, and
  the same prompt sent again must compute its last token. Neither can use a point within those
  tokens. Say states are possible every 64 tokens, and a prompt has 1,030. A state at 1,024 is
  useless to a turn that rewrites the last 10 tokens, so it is taken at 960. That costs a turn which
  repeats all 1,030 another 64 tokens, so margins are kept only while they save more than they cost.
"""

from collections.abc import Callable

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.referee import Referee
from unified_cache.core.policies.adaptive.watches import Watches
from unified_cache.core.policies.base import Placement
from unified_cache.core.tree.node import Node, Record, nearest_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier

# A pool counts as short for this many admissions after an eviction.
_SHORT_FOR = 64
# A checkpoint costs scheduler time, so a chunk's end must promise this share of its prompt.
_LEAST_GAIN = 1 / 256

_MARGIN_TOKENS = 16
# The margins' balance, in tokens. It starts above 0, so that a few prompts get one on trust.
_AT_FIRST = 64
_LEAST_BALANCE, _MOST_BALANCE = -256, 1024
# Even a margin that costs no next turn anything takes memory, or on some releases a forward pass.
_UPKEEP = 4


class Footprint:
    """What a point takes of a pool, or of shared memory. `saved` is how far back the previous point
    is: the tokens that this one saves. Where the windows of the two meet, they share slots.
    """

    def __init__(self, device: Tier) -> None:
        self._slot_bytes = device.shape.slot_bytes
        self._windows = device.windows if device.shape.needs_windows else []

    def snapshot(self, saved: int) -> int:
        """The bytes of its state and windows."""
        size = self._slot_bytes[STATE]
        for pool, window in enumerate(self._windows, WINDOW):
            size += self._slot_bytes[pool] * (saved if saved < window.length else window.length)
        return size

    def tail(self, point: Node) -> int:
        """The bytes of the KV that leads only to a leaf, and is pruned with it."""
        top = point
        while not top.parent.resumable and len(top.parent.children) == 1:
            top = top.parent
        return self._slot_bytes[FULL] * (point.end - top.start)

    def saved_per_slot(self, pool: int, saved: int) -> float:
        """For each slot that the point takes of a state or window pool."""
        if pool == STATE:
            return saved
        window = self._windows[pool - WINDOW].length
        return saved / window if saved > window else 1


class AdaptivePlacement(Placement):
    def __init__(self, device: Tier, watches: Watches, kinds: Groups, referee: Referee) -> None:
        self.footprint = Footprint(device)
        self._shape = device.shape
        self._watches = watches
        self._groups = kinds
        self._referee = referee
        # For each window or state pool, the rank of its last victim and until when that counts.
        # Shared memory has one bar, which is kept as FULL's.
        self._bars: dict[int, tuple[float, int]] = {}
        # What margins have lately saved, or would have, less what they have cost.
        self._balance = _AT_FIRST

    def evicted(self, pool: int, rank: float) -> None:
        self._bars[pool] = rank, self._watches.now + _SHORT_FOR

    def is_short(self, pool: int) -> bool:
        pool = FULL if self._shape.slot_bytes else pool
        return pool in self._bars and self._watches.now < self._bars[pool][1]

    def wants_chunk_end(self, attempt: Attempt, anchor: Node, depth: int) -> bool:
        if self._shape.resumes_anywhere:
            return True  # it takes no more slots, and lets other requests share the prefill
        if self._referee.is_behind or not any(map(self.is_short, self._bars)):
            return True
        saved = depth - nearest_point(anchor).end
        watch = self._groups.other(groups.CHUNK_END)
        near_end = attempt.length - depth <= saved  # where prompts most often part
        if not near_end and watch.chance() * saved < attempt.length * _LEAST_GAIN:
            return False
        worth = watch.worth()
        if self._shape.slot_bytes:
            per_byte = worth * saved / self.footprint.snapshot(saved)
            return not self.is_short(FULL) or per_byte >= self._bars[FULL][0]
        return not any(
            self.is_short(pool) and worth * self.footprint.saved_per_slot(pool, saved) < bar
            for pool, (bar, _) in self._bars.items()
        )

    def may_follow_prompt(self, attempt: Attempt) -> bool:
        output_end = self._groups.turn_end(attempt, groups.OUTPUT_END)
        at_end = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
        return self._referee.is_behind or 2 * at_end.chance() >= output_end.chance()

    def prefers_fork(self, attempt: Attempt, fork: int) -> bool:
        if self._referee.is_behind:
            return True
        output_end = self._groups.turn_end(attempt, groups.OUTPUT_END)
        at_end = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
        if at_end.chance() <= output_end.chance():
            return True  # the next turn will resume from the output's end
        if attempt.is_known_fork(fork):
            return True  # one checkpoint will serve all the rest
        at_fork = self._groups.other(groups.FORK)
        return at_fork.worth() * (fork - attempt.hit) > at_end.worth() * (attempt.length - fork)

    # Margins

    def place_margin(self, attempt: Attempt, prompt: int, start: int, step: int) -> None:
        early = prompt - _MARGIN_TOKENS - (prompt - _MARGIN_TOKENS - start) % step
        late = prompt - (prompt - start) % step
        if start < early < late:
            # Without states, a margin is only a few more window slots.
            is_free = not (self._shape.has_state or self.is_short(WINDOW))
            attempt.margin = early, late
            attempt.margin_depth = early if is_free or self._balance > 0 else 0
        elif attempt.margin is not None and (attempt.margin[0] > start or not attempt.admitted):
            attempt.margin, attempt.margin_depth = None, 0

    def note_margin(
        self, attempt: Attempt, point: Record, known: int, record_at: Callable[[int], Record]
    ) -> None:
        """Record both ends of the margin, so that the next turn shows which one it needs."""
        assert attempt.margin is not None
        early, late = attempt.margin
        for depth, gain in (early, early - attempt.hit), (late, early - late):
            if depth <= known:
                record = record_at(depth)
                record.margin_gain = 0 if record.reuses else gain
                if attempt.margin_depth and depth < point.depth and record.policy_data is None:
                    record.policy_data = point.policy_data  # the point's window serves both

    def weigh_margins(self, attempt: Attempt) -> None:
        """A request has been admitted: book its own margin, and what its last turn's was worth."""
        if attempt.margin_depth and self._balance > 0:
            self._balance -= _UPKEEP
        if (origin := attempt.origin) is not None:
            balance, origin.margin_gain = self._balance + origin.margin_gain, 0
            self._balance = min(max(balance, _LEAST_BALANCE), _MOST_BALANCE)
