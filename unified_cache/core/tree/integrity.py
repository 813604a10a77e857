"""Recomputes everything that a tier maintains, and compares."""

from unified_cache.core.eviction.tenants import CappedQueue, TenantSizes
from unified_cache.core.tree.key import TOKEN_BYTES
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import Borrowed
from unified_cache.core.tree.tier import Tier
from unified_cache.core.tree.tree import is_locked
from unified_cache.core.tree.windows import Window


class IntegrityError(AssertionError):
    """The cache's own books do not add up."""


def check_integrity(tier: Tier) -> None:
    """Takes time in proportion to the tree, and reads no slot."""
    tree = tier.tree
    nodes = list(tree.nodes())
    for node in nodes:
        _check_node(tier, node)
    _expect(tree.size == sum(node.end - node.start for node in nodes), "FULL size is wrong")
    borrowed = sum(len(node.kv) for node in nodes if isinstance(node.kv, Borrowed))
    _expect(tree.borrowed == borrowed, "borrowed FULL size is wrong")
    locked = sum(node.end - node.start for node in nodes if is_locked(node))
    _expect(tree.locked == locked, "locked FULL size is wrong")

    points = {node for node in nodes if node.resumable}
    with_state = points if tier.shape.has_state else set()
    stateful = {node for node in nodes if node.state is not None}
    _expect(stateful == with_state, "states and resume points differ")
    _expect(tier.states.size == len(stateful), "the count of states is wrong")
    _expect(tier.states.locks.keys() <= with_state, "a locked state is gone")
    for window in tier.windows:
        _check_window(window, nodes, points if tier.shape.needs_windows else set())
    for pool, queue in tier.queues.items():
        _expect(queue.entries.keys() <= points, f"pool {pool} queues what is no resume point")
        _expect(queue.fallen.keys() <= queue.entries.keys(), f"pool {pool} ranks what it lacks")
        _expect(len(queue.heap) <= 2 * len(queue.entries), f"pool {pool}'s heap is not compacted")
        for node in nodes:
            _expect(node in queue.entries or not queue.evictable(node), "is not queued", node)
    if tier.tenants is not None:
        _check_tenants(tier, tier.tenants, nodes)


def check_nothing_is_due(tier: Tier) -> None:
    for pool, component in enumerate(tier.components):
        _expect(not component.backlog.is_due, f"slots of pool {pool} were given up, but not freed")


def _check_node(tier: Tier, node: Node) -> None:
    length, parent, edge = node.end - node.start, node.parent, tier.tree.edge(node)
    _expect(length > 0 and node.end % tier.shape.page == 0, "is not whole pages", node)
    _expect(parent.end == node.start and parent.children[edge] is node, "is mislinked", node)
    _expect(len(node.kv) == length == len(node.tokens) // TOKEN_BYTES, "has a wrong length", node)
    locked_children = sum(map(is_locked, node.children.values()))
    shortcut = node.shortcut
    if shortcut is None or node is shortcut.last:
        _expect(node.locks >= locked_children, "is unlocked above a lock", node)
    else:
        _expect((node.locks, locked_children) == (0, is_locked(node)), "hides a lock", node)
    if shortcut is not None:
        is_linked = node is shortcut.first or parent.shortcut is shortcut
        is_copied = shortcut.tokens.startswith(
            node.tokens, (node.start - shortcut.first.start) * TOKEN_BYTES
        )
        is_whole = len(shortcut.kv) == shortcut.last.end - shortcut.first.start
        _expect(is_linked and is_copied and is_whole, "has a stale shortcut", node)
    _expect(bool(node.resumable or node.children or node.locks), "is a dead tail", node)


def _check_tenants(tier: Tier, sizes: TenantSizes, nodes: list[Node]) -> None:
    recounted = TenantSizes(sizes.tenant_of, tier.shape.pools)
    capped = [queue for queue in tier.queues.values() if isinstance(queue, CappedQueue)]
    for node in nodes:
        for pool, slots in enumerate(tier.slots_of(node)):
            recounted.add(pool, node, slots)
        for queue in capped:
            own = queue.of_tenant.get(sizes.tenant_of(node.namespace))
            is_queued = own is not None and node in own.entries
            _expect(is_queued or not queue.evictable(node), "is not in its tenant's queue", node)
    _expect(sizes.slots == recounted.slots, "the tenants' sizes are wrong")
    tenants = {sizes.tenant_of(node.namespace) for node in nodes}
    for queue in capped:
        _expect(queue.of_tenant.keys() <= tenants, "a queue has outlived its tenant")


def _check_window(window: Window, nodes: list[Node], points: set[Node]) -> None:
    _expect(window.claimed_from.keys() == points, "window claims and resume points differ")
    claims: dict[Node, dict[int, int]] = {node: {} for node in nodes}
    for point, start in window.claimed_from.items():
        _expect(start <= window.start_for(point.end), "claims less than a window", point)
        _expect(window.live_from(point, start) == start, "has a hole in its window", point)
        node = point
        while node.end > start:
            claims[node][start] = claims[node].get(start, 0) + 1
            node = node.parent
    size = locked = 0
    for node, span in window.spans.items():
        _expect(span.claims == claims.get(node), "has wrong window claims", node)
        needed = min([*span.claims, *span.pins], default=node.end)
        _expect(max(needed, node.start) <= span.start and needed < node.end, "wastes SWA", node)
        _expect(not span.pins or is_locked(node), "is pinned but not locked", node)
        size += node.end - span.start
        locked += node.end - max(span.start, min(span.pins, default=node.end))
    _expect((window.size, window.locked) == (size, locked), "SWA sizes are wrong")


def _expect(is_true: bool, fault: str, node: Node | None = None) -> None:
    if not is_true:
        raise IntegrityError(f"{node} {fault}" if node else fault)
