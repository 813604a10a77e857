"""Keeps the resume points that are expected to save the most for what they hold."""

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.referee import Referee
from unified_cache.core.policies.adaptive.watches import Valuation, Watch, Watches, watch_of
from unified_cache.core.policies.base import Policy, last_use
from unified_cache.core.tree.node import Kind, Node, Record, nearest_point, previous_point
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.core.tree.tier import Tier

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


class Footprint:
    def __init__(self, device: Tier) -> None:
        self._slot_bytes = device.shape.slot_bytes
        self._windows = device.windows if device.shape.needs_windows else []

    def snapshot(self, saved: int) -> int:
        """`saved` is how far back the previous point is. Where their windows meet, they share."""
        size = self._slot_bytes[STATE]
        for pool, window in enumerate(self._windows, WINDOW):
            size += self._slot_bytes[pool] * (saved if saved < window.length else window.length)
        return size

    def tail(self, point: Node) -> int:
        """The KV that leads only to a leaf is pruned with it."""
        top = point
        while not top.parent.resumable and len(top.parent.children) == 1:
            top = top.parent
        return self._slot_bytes[FULL] * (point.end - top.start)


# A pool counts as short for this many admissions after an eviction.
_SHORT_FOR = 64
# A checkpoint costs scheduler time, so a chunk's end must promise this share of its prompt.
_LEAST_GAIN = 1 / 256


class Adaptive(Policy):
    """A point's worth is that of its watch when the watch last changed stage."""

    ranks_per_byte = True
    holds_snapshots = False
    frees_in_batches = True
    leaves_margins = True
    yields_to_priority = True

    def __init__(self) -> None:
        self.worths: dict[Node, float] = {}
        self.valuations: dict[Tier, Valuation] = {}
        self._node_watches: dict[Node, Watch] = {}
        self._watches = Watches()
        self._groups = Groups()
        self._margin = MarginGain()
        # For each window or state pool, the value of its last victim and until when that counts.
        # Shared memory has one bar, which is kept as FULL's.
        self._bars: dict[int, tuple[float, int]] = {}

    def attach(self, device: Tier) -> None:
        self._device, self._on_device = device, self._value(device)
        self._shares_memory = bool(device.shape.slot_bytes)
        self._anywhere = device.shape.resumes_anywhere
        self._footprint = Footprint(device)
        self._referee = Referee(device)

    def attach_host(self, host: Tier, is_exclusive: bool) -> None:
        host.on_drop.append(self._value(host).dropping)
        self._referee.capacity.attach_host(host, is_exclusive)

    def _value(self, tier: Tier) -> Valuation:
        self.valuations[tier] = Valuation(tier, self.worths, self._node_watches)
        return self.valuations[tier]

    def rank(self, pool: int, node: Node) -> tuple[float, int]:
        worth = self.worths.get(node, 0.0)
        if pool == FULL:  # KV saves as many tokens as it holds
            return worth, node.accessed
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        return worth * self.saved_per_slot(pool, saved), node.used

    def rank_in_shared_memory(self, pool: int, node: Node) -> tuple[float, int]:
        """Tokens that the point is expected to save, per byte that dropping it would free."""
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        freed = self._footprint.snapshot(saved)
        if pool == FULL:
            freed += self._footprint.tail(node)
        return self.worths.get(node, 0.0) * saved / freed, last_use(pool, node)

    def saved_per_slot(self, pool: int, saved: int) -> float:
        """Of a state or a window. Neighbours share the part where their windows meet."""
        if pool == STATE:
            return saved
        window = self._device.windows[pool - WINDOW].length
        return saved / window if saved > window else 1

    # What happens

    def admitted(self, attempt: Attempt, node: Node) -> None:
        watches, origin, record = self._watches, attempt.origin, node.record
        if origin is None and record is not None and len(node.children) == 1:
            # A hit just short of a point, as for the same prompt again, is a use of that point.
            (below,) = node.children.values()
            if watch_of(record) is None and below.kind == Kind.PROMPT_END and not self._anywhere:
                record.policy_data = watch_of(below.record)
        aged = watches.tick()
        self._groups.learn(watches.now, attempt)
        aged += watches.move_frontier(self._referee.admitted(watches.now, attempt, record))
        for valuation in self.valuations.values():
            valuation.refresh(aged)
        if attempt.kept_margin:
            self._margin.charge()

        # A point is used too if it stands in for a position that was passed over in its favour.
        stands_in = origin is None or watch_of(origin) is None or origin.kind == Kind.CHUNK_END
        if origin is not None:
            self._margin.add(origin.margin_gain)
            origin.margin_gain = 0
            self._renew(attempt, origin, self._groups.of(origin, attempt), used=True)
        if record is not None:
            if record is not origin:
                self._renew(attempt, record, self._groups.of(record, attempt), stands_in)
            self._assign(node, record)

    def stored(self, attempt: Attempt, node: Node) -> None:
        record = node.record
        assert record is not None
        if node.kind == Kind.CHUNK_END and self._anywhere:
            return  # it cannot go before the next chunk has, and then inherits that one's worth
        if node.kind == Kind.PROMPT_END and not record.reuses and attempt.admitted:
            # The next turn waits for this one to end, so the point does not age until then.
            self._start_prompt_end(attempt)  # an earlier one, if it has one
            attempt.prompt_end = record
            lone = self._groups.turn_end(attempt, groups.LONE_PROMPT_END)
            followed = self._groups.turn_end(attempt, groups.FOLLOWED_PROMPT_END)
            watch = followed if followed.worth() > lone.worth() else lone
            watch.is_recent = self._watches.frontier < self._watches.now
            self._renew(attempt, record, watch, start=False)
        elif record is not attempt.origin:
            self._renew(attempt, record, self._groups.of(record, attempt))
        self._referee.stored(attempt, record)
        self._assign(node, record)

    def passed_over(self, attempt: Attempt, record: Record) -> None:
        if (watch := watch_of(record)) is None or not watch.points:
            watch = self._groups.of(record, attempt)
            watch.is_forgone = True
            self._renew(attempt, record, watch)
            self._referee.stored(attempt, record)

    def released(self, attempt: Attempt) -> None:
        self._start_prompt_end(attempt)
        point = attempt.point
        if point is not None and point.record and point.resumable and point not in self.worths:
            self._renew(attempt, point.record, self._groups.of(point.record, attempt))
            self._assign(point, point.record)  # the prefill was cut short there
        self._referee.released(attempt)

    def _start_prompt_end(self, attempt: Attempt) -> None:
        watch = watch_of(attempt.prompt_end)
        if watch is not None and watch.open and not watch.born:
            role = groups.FOLLOWED_PROMPT_END if attempt.output > 0 else groups.LONE_PROMPT_END
            watch.group = self._groups.turn_end_group(attempt, role)
            self._watches.start(watch)
            for valuation in self.valuations.values():
                valuation.refresh([watch])

    def dropping(self, node: Node, short: int | None) -> None:
        until = self._watches.now + _SHORT_FOR
        if short is not None and self._shares_memory:
            self._bars[FULL] = self.rank_in_shared_memory(short, node)[0], until
        elif short is not None and short != FULL:
            self._bars[short] = self.rank(short, node)[0], until
        self._on_device.dropping(node, short)

    def copied(self, tier: Tier, copy: Node, original: Node) -> None:
        inherited = map(self._node_watches.get, (original, copy))
        self.valuations[tier].copied(copy, [watch_of(original.record), *inherited])

    def retiring(self, node: Node) -> None:
        self._node_watches.pop(node, None)

    def _assign(self, point: Node, record: Record) -> None:
        watch = watch_of(record)
        assert watch is not None
        self._on_device.assign(point, watch)

    def _renew(
        self, attempt: Attempt, record: Record, watch: Watch, used: bool = False, start: bool = True
    ) -> None:
        if (before := watch_of(record)) is not None:
            before.close(used)
            if not before.born:  # it may still value a node
                self._watches.start(before)
        record.policy_data, watch.mark = watch, attempt.mark
        if record.kind == Kind.CHUNK_END and not record.reuses:
            # One long prompt has enough of these to push every conversation out.
            watch.yields = not (self._anywhere or self._referee.is_behind)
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
        if self._anywhere:
            return True  # it holds nothing extra, and lets other requests share the prefill
        if self._referee.is_behind or not any(map(self.is_short, self._bars)):
            return True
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

    def wants_margin(self) -> bool:
        is_free = not (self._device.shape.has_state or self.is_short(WINDOW))
        return is_free or self._margin.is_positive()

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
        if attempt.is_third_at(fork):
            return True  # one checkpoint will serve all the rest
        at_fork = self._groups.other(groups.FORK)
        return at_fork.worth() * (fork - attempt.hit) > at_end.worth() * (attempt.length - fork)
