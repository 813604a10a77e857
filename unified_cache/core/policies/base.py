"""What a policy is told, and what it decides: how points rank, and where it wants one."""

from collections.abc import Callable

from unified_cache.core.eviction.queue import Rank
from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.key import Key
from unified_cache.core.tree.node import Node, Record
from unified_cache.core.tree.slots import FULL
from unified_cache.core.tree.tier import Tier, TierObserver


class Placement:
    """Where a policy wants checkpoints. This default wants every one that is possible."""

    def is_short(self, pool: int) -> bool:
        """Whether checkpoints should keep no more of a window than resuming at their end needs."""
        return False

    def wants_chunk_end(self, attempt: Attempt, anchor: Node, depth: int) -> bool:
        """Whether to take a checkpoint inside a prompt. The request's last one is `anchor`."""
        return True

    def prefers_fork(self, attempt: Attempt, fork: int) -> bool:
        """Whether a state at the fork is better than one at the prompt's end."""
        return True

    def place_margin(
        self, attempt: Attempt, prompt: int, start: int, step: int, longest: float
    ) -> None:
        """May move the prompt's point back from its end, by setting `attempt.margin_depth` to where
        it must be. Points can be every `step` positions from `start` on, and at most `longest`
        before the end.
        """

    def output_margin(self) -> int:
        """How far before an output's end its window should let a request resume."""
        return 0

    def admitted(self, attempt: Attempt, key: Key) -> None:
        """A request with this prompt has been found in the history."""

    def note_margin(
        self, attempt: Attempt, key: Key, point: Record, record_at: Callable[[int], Record]
    ) -> None:
        """A prompt or an output has its point. Other depths of the key can be recorded."""


class Policy(TierObserver):
    """Only `rank` is required. The constructor's keyword arguments are the operator's options.

    A policy keeps its data for nodes in tables of its own. It observes both tiers, and forgets a
    node in `TreeObserver.retiring`.
    """

    placement = Placement()
    keeps_to_stock = True
    """Whether, apart from `rank`, the cache works as SGLang's own does. If not:

    - running requests unlock their windows and states early;
    - slots are freed in batches;
    - prompts may get margins;
    - clients' priorities come before ranks;
    - ranks in shared memory are per byte, and the lowest of any pool goes first.
    """
    ranks_across_pools = False
    """For a policy that keeps to stock: whether shared pools are evicted in one common order."""

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        """Called once, before anything else. A host is exclusive under write-back."""

    # How points rank

    def rank(self, pool: int, node: Node) -> Rank:
        """When `pool` is short, the lowest rank goes first, and of equals the deepest."""
        raise NotImplementedError

    def rank_in_shared_memory(self, pool: int, node: Node) -> Rank:
        """Takes the place of `rank` for a device whose pools share their memory."""
        return self.rank(pool, node)

    # What happens

    def admitted(self, attempt: Attempt, node: Node) -> None:
        """A request resumes from `node`, which may be the root."""

    def checkpointed(self, attempt: Attempt, node: Node) -> None:
        """A request is making `node` a resume point."""

    def passed_over(self, attempt: Attempt, record: Record) -> None:
        """The placement has declined a checkpoint, but the history remembers the position."""

    def reached(self, attempt: Attempt, node: Node) -> None:
        """The cached part of a request now ends at `node`. Until now it did at `attempt.point`."""

    def completed(self, attempt: Attempt, node: Node, prompt: int) -> None:
        """A finished request is cached down to `node`. Its prompt's whole pages end at `prompt`."""

    def ended(self, attempt: Attempt) -> None:
        """A request has finished, been aborted, or gone back to the queue."""

    def dropping(self, tier: Tier, point: Node, short: int | None) -> None:
        """A tier is about to give up a resume point: to make room in the pool `short`, if any."""


def last_use(pool: int, node: Node) -> int:
    """KV is used by every request that passes; a snapshot only by one that restores it."""
    return node.accessed if pool == FULL else node.used
