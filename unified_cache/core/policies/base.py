"""What a policy decides."""

from typing import Any

from unified_cache.core.node import FULL, Node


class Policy:
    """Its constructor's keyword arguments are the options that operators may set."""

    def rank(self, pool: int, node: Node) -> Any:
        """When `pool` is short, the lowest rank goes first, and of equals the deepest."""
        raise NotImplementedError


def last_use(pool: int, node: Node) -> int:
    """KV is used by every request that passes; a snapshot only by one that restores it."""
    return node.accessed if pool == FULL else node.used
