"""What a policy decides."""

from unified_cache.core.eviction.queue import Rank
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.node import Node, Record
from unified_cache.core.tree.slots import FULL
from unified_cache.core.tree.tier import Tier, TierObserver


class Policy(TierObserver):
    """Only `rank` is required. The constructor's keyword arguments are the operator's options.

    A policy keeps its data for nodes in tables of its own. It observes both tiers, and forgets a
    node in `retiring`.
    """

    ranks_across_pools = False
    """Whether pools that share their memory give it up in one common order."""
    ranks_per_byte = False
    """Whether, on shared memory, the lowest rank of any pool should pay for whichever is short."""
    holds_snapshots = True
    """Whether a running request keeps the window and state of its last checkpoint locked."""
    frees_in_batches = False
    """Whether, once the pools are full, slots may go back a little early or late to save calls."""
    leaves_margins = False
    """Whether to ask `wants_margin`."""
    yields_to_priority = False
    """Whether the requests' priorities come before its ranks."""

    def attach(self, device: Tier) -> None:
        """Called once, before anything else."""

    def attach_host(self, host: Tier, is_exclusive: bool) -> None:
        """Called next, if there is a host tier. `rank` orders its nodes too. An exclusive one
        holds what the device does not.
        """

    def rank(self, pool: int, node: Node) -> Rank:
        """When `pool` is short, the lowest rank goes first, and of equals the deepest."""
        raise NotImplementedError

    def rank_in_shared_memory(self, pool: int, node: Node) -> Rank:
        """Takes the place of `rank` for a device whose pools share their memory."""
        return self.rank(pool, node)

    # What happens

    def admitted(self, attempt: Attempt, node: Node) -> None:
        """A request resumes from `node`, which may be the root."""
        if node.end:
            self.used(node)

    def stored(self, attempt: Attempt, node: Node) -> None:
        """A request is making `node` a resume point."""
        self.used(node)

    def reached(self, attempt: Attempt, node: Node) -> None:
        """The cached part of a request now ends at `node`. Until now it did at `attempt.point`."""

    def completed(self, attempt: Attempt, node: Node, prompt: int) -> None:
        """A finished request is stored down to `node`. Its prompt's whole pages end at `prompt`."""

    def passed_over(self, attempt: Attempt, record: Record) -> None:
        """A position gets no checkpoint, but the history remembers it."""

    def released(self, attempt: Attempt) -> None:
        """A request has ended, or gone back to the queue."""

    def used(self, node: Node) -> None:
        """A snapshot has been taken or restored."""

    def dropping(self, node: Node, short: int | None) -> None:
        """The device is about to give up a resume point, because the pool `short` is."""

    # Which checkpoints to have

    def is_short(self, pool: int) -> bool:
        """Whether checkpoints should keep no more of a window than resuming at their end needs."""
        return False

    def wants_chunk_end(self, attempt: Attempt, anchor: Node, depth: int) -> bool:
        """Whether to take a periodic checkpoint. The request's last one is `anchor`."""
        return True

    def wants_margin(self) -> bool:
        """Whether a prompt's point should be usable by a request that lacks its last tokens."""
        return False

    def may_follow_prompt(self, attempt: Attempt) -> bool:
        """False if the next turn is far likelier to go on from the output than from the prompt."""
        return True

    def prefers_fork(self, attempt: Attempt, fork: int) -> bool:
        """Whether a state at the fork is better than one at the prompt's end."""
        return True


def last_use(pool: int, node: Node) -> int:
    """KV is used by every request that passes; a snapshot only by one that restores it."""
    return node.accessed if pool == FULL else node.used
