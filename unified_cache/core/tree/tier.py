"""The resume points of one set of pools: the device's, or the host's.

A resume point is where FULL KV, a whole window and a state meet. The three come and go together.
Each pool has a queue of the points that it could drop. Dropping one frees its window and its state,
and prunes the KV that led only there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unified_cache.core.counters import Counters
from unified_cache.core.eviction.queue import EvictionQueue, Protections, Rank
from unified_cache.core.eviction.tenants import CappedQueue, TenantCap, TenantSizes
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Kind, Node
from unified_cache.core.tree.slots import FULL, STATE, WINDOW, Borrowed, Join, Slots, Untracked
from unified_cache.core.tree.states import States
from unified_cache.core.tree.tree import Tree, TreeObserver, undo_shortcut
from unified_cache.core.tree.windows import Window

# Merging copies both nodes, so long ones are cheaper left apart.
_LONGEST_MERGE = 8192


@dataclass(frozen=True)
class Shape:
    """The kinds of slot that a model needs in order to resume."""

    page: int = 1
    windows: tuple[int, ...] = ()
    has_state: bool = False
    needs_windows: bool = True
    """False if the engine rebuilds a missing window, so that only running requests keep one."""
    slot_bytes: tuple[int, ...] = ()
    """What a slot of each pool takes, if the pools trade one memory between them."""

    @property
    def resumes_anywhere(self) -> bool:
        return not (self.has_state or (self.windows and self.needs_windows))

    @property
    def pools(self) -> int:
        return WINDOW + len(self.windows)


class Lock(Untracked):
    """Locks the FULL KV down to `node`, and its window and state, which can be unlocked sooner."""

    node: Node
    window_starts: Sequence[int]
    """Of the windows that it pins."""
    has_state: bool


class Match(NamedTuple):
    """Where a key can resume. It is valid until the next eviction."""

    node: Node
    depth: int
    """At the node's end, or within the node."""
    kv_depth: int
    """How deep FULL KV alone matches."""


class TierObserver(TreeObserver):
    def copied(self, tier: "Tier", copy: Node, original: Node) -> None:
        """A node of `tier` has taken over the usage of the same resume point in another tier."""


class Tier:
    """It frees nothing itself: slots that it gives up wait in each component's `backlog`."""

    def __init__(
        self,
        shape: Shape,
        rank: Callable[[int, Node], Rank],
        join: Join,
        counters: Counters,
        cap: TenantCap | None = None,
    ) -> None:
        self.shape = shape
        self.tree = Tree(shape.page, join)
        self.windows = [Window(length, shape.page, join) for length in shape.windows]
        self.states = States()
        self.tree.observers += self.windows
        self.backlog = self.tree.backlog
        self.protections = protections = Protections()
        self.on_drop: list[Callable[[Tier, Node, int | None], None]] = []
        """Called with this tier, a resume point that it is about to drop, and the pool that is
        short, if any. `cache/contents.py` lists the listeners."""
        self.components: list[Tree | States | Window] = [self.tree, self.states, *self.windows]

        self._counters = counters
        self._observers: list[TierObserver] = []
        self._anywhere = shape.resumes_anywhere
        self._needed_windows = self.windows if shape.needs_windows else []
        evictable: dict[int, Callable[[Node], bool]] = {FULL: _is_free_leaf}
        if shape.has_state:
            evictable[STATE] = self.states.can_free
        for pool, window in enumerate(self._needed_windows, WINDOW):
            evictable[pool] = window.can_shrink
        self.queues = {
            pool: EvictionQueue(partial(rank, pool), can_go, protections)
            if cap is None
            else CappedQueue(partial(rank, pool), can_go, protections, cap, pool)
            for pool, can_go in evictable.items()
        }
        self._snapshot_queues = list(self.queues.values())[1:]
        self.tenants: TenantSizes | None = None
        if cap is not None:
            self.track_tenants(cap)

    def observe(self, observer: TierObserver) -> None:
        self._observers.append(observer)
        self.tree.observers.append(observer)

    def close(self) -> None:
        """Let go of all that refers back to the tier, so that it can be freed with no collector."""
        for references in self._observers, self.tree.observers, self.on_drop, self._snapshot_queues:
            references.clear()
        self.queues.clear()

    def track_tenants(self, tenants: TenantSizes) -> None:
        """Count each tenant's slots, those that the tier has now and all that it gets."""
        for node in self.tree.nodes():
            for pool, slots in enumerate(self.slots_of(node)):
                tenants.add(pool, node, slots)
        self.tenants = tenants
        self.tree.meter = self.states.meter = tenants.add
        for pool, window in enumerate(self.windows, WINDOW):
            window.meter = partial(tenants.add, pool)

    def slots_of(self, node: Node) -> list[int]:
        """How many slots the node has of each pool."""
        spans = [window.spans.get(node) for window in self.windows]
        return [
            0 if isinstance(node.kv, Borrowed) else node.end - node.start,
            int(node.state is not None),
            *(node.end - span.start if span else 0 for span in spans),
        ]

    def slots_held(self, pool: int) -> int:
        return self.components[pool].size - (self.tree.borrowed if pool == FULL else 0)

    def evictable(self, pool: int) -> int:
        component = self.components[pool]
        return component.size - component.locked + component.backlog.size

    def match(self, key: Key) -> Match:
        """Find the deepest place to resume. This changes nothing."""
        node, kv_depth = self.tree.descend(self.tree.root, key, key.length)
        depth = kv_depth
        while depth < node.end or not node.resumable:
            if not self.shape.has_state and self._windows_reach(node, depth):
                break
            node = node.parent
            depth = node.end
        return Match(node, depth, kv_depth)

    def point_at(self, match: Match) -> Node:
        """The resume point of a match. If the key forks off within a node, this makes it."""
        node, depth, _ = match
        while node.start >= depth > 0:  # it has been split since
            node = node.parent
        if depth < node.end or not node.resumable:
            node = self.tree.cut(node, depth)
            node.kind = Kind.FORK
            self.make_point(node, [window.start_for(depth) for window in self._needed_windows])
        return node

    def _windows_reach(self, node: Node, depth: int) -> bool:
        for window in self._needed_windows:
            start, span = window.start_for(depth), window.spans.get(node)
            if span is None or span.start > max(start, node.start):
                return False
            if start < node.start and window.live_from(node.parent, start) > start:
                return False
        return True

    def make_point(
        self, node: Node, window_starts: Sequence[int], state: Slots | None = None
    ) -> None:
        """Make the node a resume point that keeps each window from the given position on."""
        for window, start in zip(self._needed_windows, window_starts, strict=False):
            if start < window.claimed_from.get(node, node.end):
                window.claim(node, start)
        if state is not None:
            self.states.put(node, state)
        below = [] if node.resumable else list(node.children.values())
        node.resumable = True
        self.reorder(node)
        while below:  # the next points down now save less
            node = below.pop()
            if node.resumable:
                self.reorder(node)
            else:
                below += node.children.values()

    def copy_usage(self, copy: Node, original: Node) -> None:
        """Take over the clocks, kind and record of the same resume point in another tier."""
        copy.accessed = max(copy.accessed, original.accessed)
        copy.used = max(copy.used, original.used)
        copy.kind, copy.record = original.kind, original.record
        for observer in self._observers:
            observer.copied(self, copy, original)

    def reorder(self, node: Node) -> None:
        """Call when a node's rank may have fallen."""
        if node.resumable:
            for queue in self._snapshot_queues if node.children else self.queues.values():
                queue.demote(node)

    def lock(
        self, node: Node, with_state: bool = True, window_starts: Sequence[int] | None = None
    ) -> Lock:
        self.tree.lock(node)
        if self.windows:
            if window_starts is None:
                window_starts = [window.start_for(node.end) for window in self.windows]
            for window, start in zip(self.windows, window_starts, strict=False):
                window.pin(node, start)
        with_state = with_state and node.state is not None
        if with_state:
            self.states.lock(node)
        return Lock(node, window_starts or (), with_state)

    def receipt_for(self, node: Node) -> Lock:
        """A receipt for a lock on the node, for a caller of SGLang's that has kept none."""
        window_starts = [window.start_for(node.end) for window in self.windows]
        return Lock(node, window_starts, node in self.states.locks)

    def unlock_state(self, lock: Lock) -> None:
        if lock.has_state:
            lock.has_state = False
            self.states.unlock(lock.node)
            self.queues[STATE].restore(lock.node)

    def narrow(self, lock: Lock, number: int, start: int) -> None:
        """Pin one window only from `start` on. Evicting its point then frees the part before."""
        window, starts = self.windows[number], list(lock.window_starts)
        before, starts[number] = starts[number], start
        if start > before:
            self.unlock_state(lock)
            lock.window_starts = starts
            window.pin(lock.node, start)
            self._unpin(lock.node, number, before)

    def unlock_snapshot(self, lock: Lock) -> None:
        """Keep only the FULL KV locked. A state without its window would be of no use."""
        self.unlock_state(lock)
        window_starts, lock.window_starts = lock.window_starts, ()
        for number, start in enumerate(window_starts):
            self._unpin(lock.node, number, start)

    def _unpin(self, node: Node, number: int, start: int) -> None:
        for point in self.windows[number].unpin(node, start):
            self.queues[WINDOW + number].restore(point)

    def unlock(self, lock: Lock) -> None:
        if lock.node.end:
            if lock.has_state or lock.window_starts:
                self.unlock_snapshot(lock)
            self.tree.unlock(lock.node)
            self._prune(lock.node)

    def evict(self, pool: int, amount: int) -> None:
        """Give up `amount` of a pool, or all that is not locked."""
        component, queue = self.components[pool], self.queues.get(pool)
        target = component.size - amount
        while queue and component.size > target and (victim := queue.peek()):
            if isinstance(component, Window):
                start = component.start_for(victim.end)
                if component.claimed_from[victim] < start:
                    component.claim(victim, start)  # it can resume without the rest
                    continue
            self.drop(victim, pool)

    def evict_ahead(self, pool: int, amount: int, victims: int) -> None:
        """Give up a few more victims that nobody waits for, until `amount` has gone."""
        component, queue = self.components[pool], self.queues.get(pool)
        target = component.size - amount
        for _ in range(victims):
            victim = queue.peek() if queue and component.size > target else None
            if victim is None or self.protections.is_awaited(victim):
                return
            self.evict(pool, 1)

    def can_drop(self, point: Node) -> bool:
        """False while a request may be resuming from the point."""
        if self.shape.has_state:
            return self.states.can_free(point)
        return all(window.can_shrink(point) for window in self._needed_windows)

    def drop(self, point: Node, short: int | None = None) -> None:
        """Give up a resume point, and the KV that only led to it."""
        if self._anywhere and not point.children:
            point.parent.resumable = True
        for listener in self.on_drop:
            listener(self, point, short)
        point.resumable = False
        for window in self._needed_windows:
            window.claim(point, None)
        if self.shape.has_state:
            self.states.free(point)
        for queue in self.queues.values():
            queue.discard(point)
        if short == FULL:  # its own tokens count as evicted, though `_prune` adds them
            self._counters.pruned -= point.end - point.start
        self._prune(point)

    def drop_from(self, top: Node) -> None:
        """Drop the points at and below a node, as far as nobody is using them."""
        nodes = [top]
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            if node.resumable and node.tokens and self.can_drop(node):
                self.drop(node)

    def cap_path(self, tail: Node, most: int) -> None:
        """Drop the shallowest points above `tail` until `most` remain, but no fork's."""
        points, node = [], tail.parent
        while node.end:
            if node.resumable:
                points.append(node)
            node = node.parent
        droppable = [p for p in reversed(points) if len(p.children) == 1 and self.can_drop(p)]
        for point in droppable[: max(len(points) + 1 - most, 0)]:
            self.drop(point)

    def _prune(self, node: Node) -> None:
        """Prune the tail that ends at `node`, and merge what remains into its only child."""
        while not (node.resumable or node.children or node.locks):
            self._counters.pruned += node.end - node.start
            leaf, node = node, node.parent
            self.tree.remove(leaf)
            if self._anywhere:
                node.resumable = True
        if not node.children:
            if not node.locks:
                self.queues[FULL].push(node)
        elif not node.resumable and len(node.children) == 1:
            (child,) = node.children.values()
            borrows = isinstance(node.kv, Borrowed) or isinstance(child.kv, Borrowed)
            if borrows or child.end - node.start > _LONGEST_MERGE:
                return
            undo_shortcut(node)
            undo_shortcut(child)
            if node.locks == min(child.locks, 1) and all(
                window.can_merge(node, child) for window in self.windows
            ):
                self.tree.merge(node, child)


def _is_free_leaf(node: Node) -> bool:
    return node.resumable and not (node.children or node.locks) and node.end > 0
