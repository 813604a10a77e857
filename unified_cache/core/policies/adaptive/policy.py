"""Keeps the resume points that are expected to save the most for what they hold."""

from typing import cast

from unified_cache.core.attempt import Attempt
from unified_cache.core.node import Node, nearest_point, previous_point
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.footprint import Footprint
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.valuation import Valuation
from unified_cache.core.policies.adaptive.watches import Watch, Watches
from unified_cache.core.policies.restores import CountsRestores
from unified_cache.core.record import Kind, Record
from unified_cache.core.slots import FULL, STATE, WINDOW
from unified_cache.core.tier import Tier

# A pool counts as short for this many admissions after an eviction.
_SHORT_FOR = 64
# A path keeps this many of its latest points, and one for each such share that it has grown by.
_RECENT_POINTS = 4
_SHARES = 12
# A checkpoint costs scheduler time, so a chunk's end must promise this share of its prompt.
_LEAST_GAIN = 1 / 256
# An output's end is kept if it is used at least this often for each use of the prompt's end.
_LEAST_USE = 1 / 16


class Adaptive(CountsRestores):
    """A point's worth is that of its watch when the watch last changed stage."""

    ranks_per_byte = True
    holds_snapshots = False
    frees_in_batches = True

    def __init__(self) -> None:
        super().__init__()
        self.worths: dict[Node, float] = {}
        self.valuations: dict[Tier, Valuation] = {}
        self._node_watches: dict[Node, Watch] = {}
        self._watches = Watches()
        self._groups = Groups()
        # For each window or state pool, the value of its last victim and until when that counts.
        # Shared memory has one bar, which is kept as FULL's.
        self._bars: dict[int, tuple[float, int]] = {}

    def attach(self, device: Tier) -> None:
        self._device, self._on_device = device, self._value(device)
        self._shares_memory = bool(device.shape.slot_bytes)
        self._footprint = Footprint(device)

    def attach_host(self, host: Tier) -> None:
        host.on_drop.append(self._value(host).dropping)

    def _value(self, tier: Tier) -> Valuation:
        self.valuations[tier] = Valuation(tier, self.worths, self._node_watches)
        return self.valuations[tier]

    def rank(self, pool: int, node: Node) -> tuple[float, int]:
        worth = self.worths.get(node, 0.0)
        if pool == FULL:  # KV saves as many tokens as it holds
            return worth, node.used
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        return worth * self.saved_per_slot(pool, saved), node.used

    def rank_in_shared_memory(self, pool: int, node: Node) -> tuple[float, int]:
        """Tokens that the point is expected to save, per byte that dropping it would free."""
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        freed = self._footprint.snapshot(saved)
        if pool == FULL:
            freed += self._footprint.tail(node)
        return self.worths.get(node, 0.0) * saved / freed, node.used

    def saved_per_slot(self, pool: int, saved: int) -> float:
        """Of a state or a window. Neighbours share the part where their windows meet."""
        if pool == STATE:
            return saved
        window = self._device.windows[pool - WINDOW].length
        return saved / window if saved > window else 1

    # What happens

    def admitted(self, attempt: Attempt, node: Node) -> None:
        super().admitted(attempt, node)
        aged = self._watches.tick()
        for valuation in self.valuations.values():
            valuation.refresh(aged)
        self._groups.learn(self._watches.now, attempt)

        origin, record = attempt.origin, node.record
        if origin is not None:
            self._renew(origin, self._groups.of(origin, attempt), used=True)
        if record is not None:
            if record is not origin:
                # A chunk's end exists to be fallen back on, so for it that counts as a use.
                self._renew(record, self._groups.of(record, attempt), node.kind == Kind.CHUNK_END)
            self._assign(node, record)

    def stored(self, attempt: Attempt, node: Node) -> None:
        super().stored(attempt, node)
        record = node.record
        assert record is not None
        if node.kind == Kind.PROMPT_END and not record.reuses and attempt.admitted:
            # The next turn waits for this one to end, so the point does not age until then.
            self.released(attempt)  # of an earlier prompt end, if it has one
            attempt.prompt_end = record
            lone = self._groups.turn_end(attempt, groups.LONE_PROMPT_END)
            followed = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
            self._renew(record, max(lone, followed, key=Watch.worth), start=False)
        elif record is not attempt.origin:
            self._renew(record, self._groups.of(record, attempt))
        self._assign(node, record)

    def passed_over(self, attempt: Attempt, record: Record) -> None:
        if _watch_of(record) is None:
            self._renew(record, self._groups.of(record, attempt))

    def released(self, attempt: Attempt) -> None:
        watch = _watch_of(attempt.prompt_end)
        if watch is not None and watch.open and not watch.born:
            role = groups.FOLLOWED_PROMPT_END if attempt.output > 0 else groups.LONE_PROMPT_END
            watch.group = self._groups.turn_end_group(attempt, role)
            self._watches.start(watch)
            self._on_device.refresh([watch])

    def dropping(self, node: Node, short: int | None) -> None:
        until = self._watches.now + _SHORT_FOR
        if short is not None and self._shares_memory:
            self._bars[FULL] = self.rank_in_shared_memory(short, node)[0], until
        elif short is not None and short != FULL:
            self._bars[short] = self.rank(short, node)[0], until
        self._on_device.dropping(node, short)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        super().copied(tier, copy, original)
        inherited = map(self._node_watches.get, (original, copy))
        self.valuations[tier].copied(copy, [_watch_of(original.record), *inherited])

    def retiring(self, node: Node) -> None:
        super().retiring(node)
        self._node_watches.pop(node, None)

    def _assign(self, point: Node, record: Record) -> None:
        watch = _watch_of(record)
        assert watch is not None
        self._on_device.assign(point, watch)

    def _renew(self, record: Record, watch: Watch, used: bool = False, start: bool = True) -> None:
        if (before := _watch_of(record)) is not None:
            before.close(used)
            if not before.born:  # it may still value a node
                self._watches.start(before)
        record.policy_data = watch
        if start:
            self._watches.start(watch)

    # Which checkpoints to have

    def is_short(self, pool: int) -> bool:
        pool = FULL if self._shares_memory else pool
        return pool in self._bars and self._watches.now < self._bars[pool][1]

    def wants_chunk_end(self, attempt: Attempt, anchor: Node, depth: int) -> bool:
        """Only if it would repay its cost and outrank the last victims. Each one skipped adds to
        the next one's value, so those taken are evenly spaced.
        """
        if self._device.shape.resumes_anywhere:
            return True  # it holds nothing extra, and lets other requests share the prefill
        saved = depth - nearest_point(anchor).end
        watch = self._groups.other(groups.CHUNK_END)
        near_end = attempt.length - depth <= saved  # where prompts most often part
        if not near_end and watch.chance() * saved < attempt.length * _LEAST_GAIN:
            return False
        worth = watch.worth()
        if self._shares_memory:
            per_byte = worth * saved / self._footprint.snapshot(saved)
            return not self.is_short(FULL) or per_byte >= self._bars[FULL][0]
        return not any(
            self.is_short(pool) and worth * self.saved_per_slot(pool, saved) < bar
            for pool, (bar, _) in self._bars.items()
        )

    def wants_output_end(self, attempt: Attempt) -> bool:
        """Not once it is plain that next turns resume from the prompt's end instead."""
        output_end = self._groups.turn_end(attempt, groups.OUTPUT_END)
        prompt_end = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
        return output_end.chance() >= prompt_end.chance() * _LEAST_USE

    def prefers_fork(self, attempt: Attempt, fork: int) -> bool:
        output_end = self._groups.turn_end(attempt, groups.OUTPUT_END)
        at_end = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
        if at_end.chance() <= output_end.chance():
            return True  # the next turn will resume from the output's end
        if (origin := attempt.origin) and origin.depth >= fork and origin.kind == Kind.FORK:
            return True  # a third request passes here, and one checkpoint will serve all the rest
        at_fork = self._groups.other(groups.FORK)
        return at_fork.worth() * (fork - attempt.hit) > at_end.worth() * (attempt.length - fork)

    def redundant_point(self, node: Node) -> Node | None:
        """Thin a long conversation's old turns, which would make every walk down it longer."""
        below = point = above = node
        for _ in range(_RECENT_POINTS + 1):
            if not above.end:
                return None
            below, point, above = point, above, previous_point(above)
        close = (below.end - above.end) * _SHARES < node.end
        if not close or point in self._device.protections:
            return None
        return None if len(point.children) > 1 or self.restores(point) > 1 else point


def _watch_of(record: Record | None) -> Watch | None:
    """The wait for the point's next use."""
    return None if record is None else cast("Watch | None", record.policy_data)
