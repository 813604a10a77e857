"""What a policy decides."""

from typing import Any

from unified_cache.core.history import Record
from unified_cache.core.node import FULL, Node
from unified_cache.core.tier import Tier
from unified_cache.core.visit import Visit


class Policy:
    """Only `rank` is required. The constructor's keyword arguments are the operator's options."""

    ranks_across_pools = False
    """Whether pools that share their memory give it up in one common order."""
    holds_snapshots = True
    """Whether a running request keeps the window and state of its last checkpoint locked."""
    frees_in_batches = False
    """Whether, once the pools are full, slots may go back a little early or late to save calls."""

    def attach(self, device: Tier) -> None:
        """Called once, before anything else."""

    def attach_host(self, host: Tier) -> None:
        """Called next, if there is a host tier. `rank` orders its nodes too."""

    def rank(self, pool: int, node: Node) -> Any:
        """When `pool` is short, the lowest rank goes first, and of equals the deepest."""
        raise NotImplementedError

    # What happens

    def admitted(self, visit: Visit, node: Node) -> None:
        """A request resumes from `node`, which may be the root."""
        if node.end:
            self.used(node)

    def stored(self, visit: Visit, node: Node) -> None:
        """A request is making `node` a resume point."""
        self.used(node)

    def passed_over(self, visit: Visit, record: Record) -> None:
        """A fork or an output's end gets no checkpoint, but the history remembers it."""

    def released(self, visit: Visit) -> None:
        """A request has ended, or gone back to the queue."""

    def used(self, node: Node) -> None:
        """A snapshot has been taken or restored."""

    def dropping(self, node: Node, short: int | None) -> None:
        """The device is about to give up a resume point, because the pool `short` is."""

    # Which checkpoints to have

    def is_short(self, pool: int) -> bool:
        """Whether checkpoints should keep no more of a window than resuming at their end needs."""
        return False

    def wants_chunk_end(self, visit: Visit, anchor: Node, depth: int) -> bool:
        """Whether to take a periodic checkpoint. The request's last one is `anchor`."""
        return True

    def wants_output_end(self, visit: Visit) -> bool:
        """Whether to keep what the request has generated."""
        return True

    def prefers_fork(self, visit: Visit, fork: int) -> bool:
        """Whether a state at the fork is better than one at the prompt's end."""
        return True

    def spare(self, node: Node) -> Node | None:
        """A point above the new point `node` that is not worth keeping even if there is room."""
        return None


def previous_point(node: Node) -> Node:
    """Where a request would resume if the node's own resume point were gone."""
    node = node.parent
    while not node.resumable:
        node = node.parent
    return node


def last_use(pool: int, node: Node) -> int:
    """KV is used by every request that passes; a snapshot only by one that restores it."""
    return node.accessed if pool == FULL else node.used
