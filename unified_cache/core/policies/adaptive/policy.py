"""Keeps the resume points that are expected to save the most for what they hold."""

from functools import partial

from unified_cache.core.history import Record
from unified_cache.core.node import FULL, STATE, WINDOW, Kind, Node
from unified_cache.core.policies.adaptive import groups
from unified_cache.core.policies.adaptive.groups import Groups
from unified_cache.core.policies.adaptive.watches import Side, Watch, Watches
from unified_cache.core.policies.base import Policy, previous_point
from unified_cache.core.tier import Tier
from unified_cache.core.visit import Visit

# A pool counts as short for this many admissions after an eviction.
_SHORT_FOR = 64
# A path keeps this many of its latest points, and one for each such share that it has grown by.
_RECENT_POINTS = 4
_SHARES = 12
# A checkpoint costs scheduler time, so a chunk's end must promise this share of its prompt.
_LEAST_GAIN = 1 / 256
# An output's end is kept if it is used at least this often for each use of the prompt's end.
_LEAST_USE = 1 / 16


class Adaptive(Policy):
    """A node's `credit` is the worth of its `watch` when that last changed stage."""

    holds_snapshots = False
    frees_in_batches = True

    def __init__(self) -> None:
        self._watches = Watches()
        self._groups = Groups()
        # For each window or state pool, the value of its last victim and until when that counts.
        self._bars: dict[int, tuple[float, int]] = {}

    def attach(self, device: Tier) -> None:
        self._device = device

    def attach_host(self, host: Tier) -> None:
        self._host = host
        host.on_drop.append(partial(self._bequeath, "host"))
        host.on_copy.append(partial(self._follow_copy, "host"))
        self._device.on_copy.append(partial(self._follow_copy, "device"))

    def rank(self, pool: int, node: Node) -> tuple[float, int]:
        if pool == FULL:  # KV saves as many tokens as it holds
            return node.credit, node.used
        saved = node.end - (node.start if node.parent.resumable else previous_point(node).end)
        return node.credit * (saved if pool == STATE else self._leverage(pool, saved)), node.used

    def _leverage(self, pool: int, saved: int) -> float:
        """Tokens saved for each slot held. Neighbours share the part where their windows meet."""
        if pool == STATE:
            return saved
        window = self._device.windows[pool - WINDOW].length
        return saved / window if saved > window else 1

    # What happens

    def admitted(self, visit: Visit, node: Node) -> None:
        for watch in self._watches.tick():
            worth = watch.worth()
            if watch.device:
                self._revalue(self._device, watch.device, worth)
            if watch.host:
                self._revalue(self._host, watch.host, worth)
        self._groups.learn(self._watches.now, visit)

        origin = visit.origin
        if origin is not None:
            self._renew(origin, self._groups.of(origin, visit), used=True)
        if node.record is not None:
            if node.record is not origin:
                # A chunk's end exists to be fallen back on, so for it that counts as a use.
                used = node.kind == Kind.CHUNK_END
                self._renew(node.record, self._groups.of(node.record, visit), used)
            self._assign("device", node, node.record.watch)

    def stored(self, visit: Visit, node: Node) -> None:
        record = node.record
        assert record is not None
        if node.kind == Kind.PROMPT_END and not record.reuses and visit.admitted:
            # The next turn waits for this one to end, so the point does not age until then.
            self.released(visit)  # of an earlier prompt end, if it has one
            visit.prompt_end = record
            lone = self._groups.turn_end(visit, groups.LONE_PROMPT_END)
            followed = self._groups.turn_end(visit, groups.FOLLOWED_PROMPT_END)
            self._renew(record, max(lone, followed, key=Watch.worth), start=False)
        elif record is not visit.origin:
            self._renew(record, self._groups.of(record, visit))
        self._assign("device", node, record.watch)

    def passed_over(self, visit: Visit, record: Record) -> None:
        if record.watch is None:
            self._renew(record, self._groups.of(record, visit))

    def released(self, visit: Visit) -> None:
        record = visit.prompt_end
        if record is not None and record.watch.open and not record.watch.born:
            followed = visit.output > 0
            role = groups.FOLLOWED_PROMPT_END if followed else groups.LONE_PROMPT_END
            watch = record.watch
            watch.group = groups.turn_end_group(visit, role)
            self._watches.start(watch)
            if watch.device:
                self._revalue(self._device, watch.device, watch.worth())

    def dropping(self, node: Node, short: int | None) -> None:
        if short is not None and short != FULL:
            self._bars[short] = self.rank(short, node)[0], self._watches.now + _SHORT_FOR
        self._bequeath("device", node)

    def _renew(self, record: Record, watch: Watch, used: bool = False, start: bool = True) -> None:
        if record.watch is not None:
            record.watch.close(used)
            if not record.watch.born:  # it may still value a node
                self._watches.start(record.watch)
        record.watch = watch
        if start:
            self._watches.start(watch)

    def _bequeath(self, side: Side, node: Node, _: int | None = None) -> None:
        """Whoever would have resumed from a dropped point will resume from the one before it."""
        watch, heir = node.watch, previous_point(node)
        if watch is not None and getattr(watch, side) is node:
            setattr(watch, side, None)
            if heir.end and node.credit > heir.credit:
                self._assign(side, heir, watch)
        node.credit = 0.0  # a match may make it a point again

    def _follow_copy(self, side: Side, copy: Node, original: Node) -> None:
        """What the original has inherited is the copy's only if this tier has nothing deeper."""
        watches = original.record and original.record.watch, original.watch, copy.watch
        free = [watch for watch in watches if watch and getattr(watch, side) in (None, copy)]
        if free:
            self._assign(side, copy, max(free, key=Watch.worth))
        else:
            copy.credit = 0.0

    def _assign(self, side: Side, node: Node, watch: Watch) -> None:
        """A watch values one node of each tier."""
        tier, displaced = self._device if side == "device" else self._host, getattr(watch, side)
        if displaced is not None and displaced is not node:
            displaced.watch = None
            self._revalue(tier, displaced, 0.0)
        if node.watch is not None and getattr(node.watch, side) is node:
            setattr(node.watch, side, None)
        setattr(watch, side, node)
        node.watch = watch
        self._revalue(tier, node, watch.worth())

    @staticmethod
    def _revalue(tier: Tier, node: Node, worth: float) -> None:
        before, node.credit = node.credit, worth
        if worth < before:
            tier.reorder(node)

    # Which checkpoints to have

    def is_short(self, pool: int) -> bool:
        return pool in self._bars and self._watches.now < self._bars[pool][1]

    def wants_chunk_end(self, visit: Visit, anchor: Node, depth: int) -> bool:
        """Only if it would repay its cost and outrank the last victims. Each one skipped adds to
        the next one's value, so those taken are evenly spaced.
        """
        if self._device.shape.resumes_anywhere:
            return True  # it holds nothing extra, and lets other requests share the prefill
        saved = depth - (anchor if anchor.resumable else previous_point(anchor)).end
        watch = self._groups.other(groups.CHUNK_END)
        near_end = visit.length - depth <= saved  # where prompts most often part
        if not near_end and watch.chance() * saved < visit.length * _LEAST_GAIN:
            return False
        worth = watch.worth()
        return not any(
            self.is_short(pool) and worth * self._leverage(pool, saved) < bar
            for pool, (bar, _) in self._bars.items()
        )

    def wants_output_end(self, visit: Visit) -> bool:
        """Not once it is plain that next turns resume from the prompt's end instead."""
        output_end = self._groups.turn_end(visit, groups.OUTPUT_END)
        prompt_end = self._groups.turn_end(visit, groups.FOLLOWED_PROMPT_END)
        return output_end.chance() >= prompt_end.chance() * _LEAST_USE

    def prefers_fork(self, visit: Visit, fork: int) -> bool:
        output_end = self._groups.turn_end(visit, groups.OUTPUT_END)
        at_end = self._groups.turn_end(visit, groups.FOLLOWED_PROMPT_END)
        if at_end.chance() <= output_end.chance():
            return True  # the next turn will resume from the output's end
        if (origin := visit.origin) and origin.depth >= fork and origin.kind == Kind.FORK:
            return True  # a third request passes here, and one checkpoint will serve all the rest
        at_fork = self._groups.other(groups.FORK)
        return at_fork.worth() * (fork - visit.hit) > at_end.worth() * (visit.length - fork)

    def spare(self, node: Node) -> Node | None:
        """Thin a long conversation's old turns, which would make every walk down it longer."""
        below = point = above = node
        for _ in range(_RECENT_POINTS + 1):
            if not above.end:
                return None
            below, point, above = point, above, previous_point(above)
        close = (below.end - above.end) * _SHARES < node.end
        wanted = point.shield or len(point.children) > 1 or point.restores > 1
        return point if close and not wanted else None
