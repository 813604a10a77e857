"""Which checkpoints `adaptive` takes. It skips none while the pools have room.

- A chunk's end. While windows or states are short, it must outrank the last victim. Each one that
  is skipped adds to what the next would save, so those taken are evenly spaced.
- A fork. Where it and the prompt's end compete for one state, the likelier to be used gets it.
- A margin, where the next request is likely to leave a prompt or an output before its end.
"""

from collections.abc import Callable

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.margins import MARGINS, Margins, point_before
from unified_cache.core.policies.adaptive.referee import Referee
from unified_cache.core.policies.adaptive.watches import Watches
from unified_cache.core.policies.base import Placement
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Node, Record, nearest_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier

# A pool counts as short for this many admissions after an eviction.
_SHORT_FOR = 64
# A checkpoint costs scheduler time. So a chunk's end must promise this share of its prompt, and
# this many times as much as the last victim.
_LEAST_GAIN, _OUTRANK = 1 / 256, 3
# So many chunks' ends are taken whatever they promise: at first, and after a prefill is cut short.
_ON_TRUST = 32
_MARGINS_ON_TRUST = 16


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
        self._on_trust = _ON_TRUST
        spans, costs = not self._shape.has_state, self._shape.slot_bytes
        price = costs[WINDOW] / costs[FULL] if spans and costs[WINDOW:] else 1
        self._prompts = Margins(spans=spans, slot_price=price, on_trust=_MARGINS_ON_TRUST)
        self._outputs = Margins(spans=spans, slot_price=price, on_trust=0)

    def cut_short(self) -> None:
        """A prefill has ended early, and is likely to be sent again."""
        self._on_trust = _ON_TRUST

    def evicted(self, pool: int, rank: float) -> None:
        self._bars[pool] = rank, self._watches.now + _SHORT_FOR

    def is_short(self, pool: int) -> bool:
        pool = FULL if self._shape.slot_bytes else pool
        return pool in self._bars and self._watches.now < self._bars[pool][1]

    def wants_chunk_end(self, attempt: Attempt, anchor: Node, depth: int) -> bool:
        if self._shape.resumes_anywhere:
            return True  # it takes no more slots, and lets other requests share the prefill
        self._on_trust -= 1
        if self._referee.is_behind:
            self._prompts.raise_floor(attempt.mark, depth)
            return True
        if self._on_trust >= 0 or not any(map(self.is_short, self._bars)):
            return True
        saved = depth - nearest_point(anchor).end
        watch = self._groups.other(groups.CHUNK_END)
        near_end = attempt.length - depth <= saved  # where prompts most often part
        if not near_end and watch.chance() * saved < attempt.length * _LEAST_GAIN:
            return False
        worth = watch.worth() / _OUTRANK
        if self._shape.slot_bytes:
            per_byte = worth * saved / self.footprint.snapshot(saved)
            return not self.is_short(FULL) or per_byte >= self._bars[FULL][0]
        return not any(
            self.is_short(pool) and worth * self.footprint.saved_per_slot(pool, saved) < bar
            for pool, (bar, _) in self._bars.items()
        )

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

    def place_margin(
        self, attempt: Attempt, prompt: int, start: int, step: int, longest: float
    ) -> None:
        margin, has_state = self._prompts.best, self._shape.has_state
        if not (margin or has_state or self.is_short(WINDOW)):
            margin = MARGINS[1]  # only a few more window slots
        early, late = point_before(prompt - margin, start, step), point_before(prompt, start, step)
        if not has_state:
            early = max(early, start or step)
        if not attempt.admitted or attempt.margin_depth > start or start < early < late:
            attempt.prompt, attempt.last_point, attempt.step = prompt, late, step
            attempt.margin_depth = early if start - (not has_state) < early < late else 0
        if prompt - attempt.margin_depth > longest:
            attempt.margin_depth = 0

    def output_margin(self) -> int:
        return self._outputs.best

    def admitted(self, attempt: Attempt, key: Key) -> None:
        otherwise = attempt.origin.depth if attempt.origin else 0
        self._prompts.weigh(attempt.follows, key, otherwise)
        self._outputs.weigh(attempt.follows, key, otherwise)
        lost_to = attempt.origin.lost_to if attempt.origin and otherwise > attempt.hit else None
        if lost_to == WINDOW and not (self._shape.slot_bytes or self._shape.has_state):
            for margins in self._prompts, self._outputs:
                margins.blame(otherwise - attempt.hit, 2 * self._shape.windows[0])
        if attempt.last_point > (floor := max(attempt.hit, attempt.fork)):
            ends = attempt.last_point, attempt.prompt
            self._prompts.note(attempt.mark, key, floor, *ends, attempt.step)

    def note_margin(
        self, attempt: Attempt, key: Key, point: Record, record_at: Callable[[int], Record]
    ) -> None:
        """Record both ends of the margin, so that the history has the one that a request passes."""
        early, late = attempt.margin_depth, attempt.last_point
        if point.depth > max(attempt.prompt, attempt.length):
            early = late = self._note_output(attempt, key, point.depth)
        for depth in (early, late) if early > attempt.hit else ():
            if depth <= key.length:
                record = record_at(depth)
                record.margin_depth = early
                if depth < point.depth and record.policy_data is None:
                    record.policy_data = point.policy_data  # the point's window serves both

    def _note_output(self, attempt: Attempt, key: Key, last: int) -> int:
        """An output's point is at `last`. Return where its margin begins, or 0 if it has none.

        A state gets none: the only earlier one is in a slot that overlap may have overwritten.
        """
        if self._shape.has_state or not attempt.step:
            return 0
        floor = attempt.point.end if attempt.point else 0
        self._outputs.note(attempt.mark, key, floor, last, key.length, attempt.step)
        early = point_before(key.length - self._outputs.best, 0, attempt.step)
        return early if floor < early < last else 0
