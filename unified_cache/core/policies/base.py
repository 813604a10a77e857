"""What a policy decides."""

from typing import Any

from unified_cache.core.node import FULL, Node


class Policy:
    """Its constructor's keyword arguments are the options that operators may set."""

    ranks_across_pools = False
    """Whether pools that share their memory give it up in one common order."""

    def rank(self, pool: int, node: Node) -> Any:
        """When `pool` is short, the lowest rank goes first, and of equals the deepest."""
        raise NotImplementedError

    def used(self, node: Node) -> None:
        """A snapshot has been taken or restored."""

    def dropping(self, node: Node, short: int | None) -> None:
        """The device is about to give up a resume point, because the pool `short` is."""


def previous_point(node: Node) -> Node:
    """Where a request would resume if the node's own resume point were gone."""
    node = node.parent
    while not node.resumable:
        node = node.parent
    return node


def last_use(pool: int, node: Node) -> int:
    """KV is used by every request that passes; a snapshot only by one that restores it."""
    return node.accessed if pool == FULL else node.used
