"""Resume points: where FULL KV, a whole window and a state meet. They come and go as a unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unified_cache.core.key import Key
from unified_cache.core.node import FULL, STATE, WINDOW, Join, Kind, Node, Slots
from unified_cache.core.queue import EvictionQueue
from unified_cache.core.states import States
from unified_cache.core.tree import Tree
from unified_cache.core.window import Window

# Merging copies both nodes, so long ones are cheaper left apart.
_LONGEST_MERGE = 8192


@dataclass(frozen=True)
class Shape:
    """What a model needs in order to resume."""

    page: int = 1
    windows: tuple[int, ...] = ()
    has_state: bool = False
    needs_windows: bool = True
    """False if the engine rebuilds a missing window, so that only running requests keep one."""

    @property
    def resumes_anywhere(self) -> bool:
        return not (self.has_state or (self.windows and self.needs_windows))


class Lock:
    """Keeps the FULL KV down to `node`, and until they are released its window and state."""

    __slots__ = ("firsts", "holds_state", "node")

    def __init__(self, node: Node, firsts: Sequence[int], holds_state: bool) -> None:
        self.node = node
        # Where each pinned window begins.
        self.firsts = firsts
        self.holds_state = holds_state


class Tier:
    """The cached contents of one set of pools.

    It frees nothing itself: slots that it gives up wait in each component's `freed` for the caller.
    """

    def __init__(self, shape: Shape, rank: Callable[[int, Node], Any], join: Join) -> None:
        self.shape = shape
        self.tree = Tree(shape.page, join)
        self.windows = [Window(length, shape.page, join) for length in shape.windows]
        self.states = States()
        self.tree.observers += self.windows
        self.freed = self.tree.freed
        self.held: dict[object, list[Slots]] = {}
        """Duplicates that a transfer may read until their request ends."""
        self.pruned = 0
        """Tokens freed because they no longer led to a resume point."""
        self.on_drop: list[Callable[[Node, int | None], None]] = []
        """Called with a resume point that is still whole, and the pool that is short, if any."""
        self.on_copy: list[Callable[[Node, Node], None]] = []
        """Called with a point, and the twin in another tier whose past it has taken over."""
        self.components: list[Tree | States | Window] = [self.tree, self.states, *self.windows]

        self._anywhere = shape.resumes_anywhere
        self._needed_windows = self.windows if shape.needs_windows else []
        self.queues = {FULL: EvictionQueue(partial(rank, FULL), _is_free_leaf)}
        if shape.has_state:
            self.queues[STATE] = EvictionQueue(partial(rank, STATE), self.states.can_free)
        for pool, window in enumerate(self._needed_windows, WINDOW):
            self.queues[pool] = EvictionQueue(partial(rank, pool), window.can_shrink)
        self._snapshot_queues = list(self.queues.values())[1:]

    def evictable(self, pool: int) -> int:
        component = self.components[pool]
        return component.size - component.locked + component.freed.size

    def match(self, key: Key) -> tuple[Node, int]:
        """Return the deepest place to resume, and how deep FULL KV alone matches."""
        node, kv_depth = self.tree.descend(self.tree.root, key, key.length)
        depth = kv_depth
        while depth < node.end or not node.resumable:
            if not self.shape.has_state and self._windows_reach(node, depth):
                node = self.tree.cut(node, depth)
                node.kind = Kind.FORK
                self.mark(node, [window.first(depth) for window in self._needed_windows])
                break
            node = node.parent
            depth = node.end
        return node, kv_depth

    def _windows_reach(self, node: Node, depth: int) -> bool:
        for window in self._needed_windows:
            first, span = window.first(depth), window.spans.get(node)
            if span is None or span.start > max(first, node.start):
                return False
            if first < node.start and window.live_from(node.parent, first) > first:
                return False
        return True

    def mark(self, node: Node, firsts: Sequence[int], state: Slots | None = None) -> None:
        """Make the node a resume point that keeps each window from the given position on."""
        for window, first in zip(self._needed_windows, firsts, strict=False):
            if first < window.claimed_from.get(node, node.end):
                window.claim(node, first)
        if state is not None:
            self.states.slots[node] = state
        below = [] if node.resumable else list(node.children.values())
        node.resumable = True
        self.reorder(node)
        while below:  # the next points down now save less
            node = below.pop()
            if node.resumable:
                self.reorder(node)
            else:
                below += node.children.values()

    def take_stats(self, point: Node, twin: Node) -> None:
        point.take_stats(twin)
        for listener in self.on_copy:
            listener(point, twin)

    def reorder(self, node: Node) -> None:
        """Call when a node's rank may have fallen."""
        if node.resumable:
            for queue in self._snapshot_queues if node.children else self.queues.values():
                queue.push(node)

    def lock(
        self, node: Node, with_state: bool = True, firsts: Sequence[int] | None = None
    ) -> Lock:
        self.tree.lock(node)
        if firsts is None:
            firsts = [window.first(node.end) for window in self.windows]
        for window, first in zip(self.windows, firsts, strict=False):
            window.pin(node, first)
        with_state = with_state and node in self.states.slots
        if with_state:
            self.states.lock(node)
        return Lock(node, firsts, with_state)

    def release_state(self, lock: Lock) -> None:
        if lock.holds_state:
            lock.holds_state = False
            self.states.unlock(lock.node)
            self.queues[STATE].restore(lock.node)

    def release_snapshot(self, lock: Lock) -> None:
        """Keep only the FULL KV locked. A state without its window would be of no use."""
        self.release_state(lock)
        firsts, lock.firsts = lock.firsts, ()
        for number, first in enumerate(firsts):
            window = self.windows[number]
            for node in window.unpin(lock.node, first):
                self.queues[WINDOW + number].restore(node)

    def unlock(self, lock: Lock) -> None:
        if lock.node.end:
            self.release_snapshot(lock)
            self.tree.unlock(lock.node)
            self._tidy(lock.node)

    def evict(self, pool: int, amount: int) -> None:
        """Give up `amount` of a pool, or all that is not locked."""
        component, queue = self.components[pool], self.queues.get(pool)
        target = component.size - amount
        while queue and component.size > target and (victim := queue.first()):
            if isinstance(component, Window):
                first = component.first(victim.end)
                if component.claimed_from[victim] < first:
                    component.claim(victim, first)  # it can resume without the rest
                    continue
            self.drop(victim, pool)

    def evict_ahead(self, pool: int, amount: int, victims: int) -> None:
        """Give up a few more victims that nobody waits for, until `amount` has gone."""
        component, queue = self.components[pool], self.queues.get(pool)
        target = component.size - amount
        for _ in range(victims):
            victim = queue.first() if queue and component.size > target else None
            if victim is None or victim.shield > 0:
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
            listener(point, short)
        point.resumable = False
        for window in self._needed_windows:
            window.claim(point, None)
        if self.shape.has_state:
            self.states.free(point)
        for queue in self.queues.values():
            queue.discard(point)
        if short == FULL:
            self.pruned -= point.end - point.start
        self._tidy(point)

    def cap_path(self, tail: Node, most: int) -> None:
        """Drop the shallowest points above `tail` until `most` remain, but no fork's."""
        points, node = [], tail.parent
        while node.end:
            if node.resumable:
                points.append(node)
            node = node.parent
        spare = [p for p in reversed(points) if len(p.children) == 1 and self.can_drop(p)]
        for point in spare[: max(len(points) + 1 - most, 0)]:
            self.drop(point)

    def _tidy(self, node: Node) -> None:
        """Prune the tail that ends at `node`, and merge what remains if it is a bare chain."""
        while not (node.resumable or node.children or node.locks):
            self.pruned += node.end - node.start
            self.tree.remove(node)
            node = node.parent
            if self._anywhere:
                node.resumable = True
        if not node.children:
            if not node.locks:
                self.queues[FULL].push(node)
        elif not node.resumable and len(node.children) == 1:
            (child,) = node.children.values()
            if (
                child.end - node.start <= _LONGEST_MERGE
                and node.locks == min(child.locks, 1)
                and all(window.can_merge(node, child) for window in self.windows)
            ):
                self.tree.merge(node, child)


def _is_free_leaf(node: Node) -> bool:
    return node.resumable and not (node.children or node.locks) and node.end > 0
