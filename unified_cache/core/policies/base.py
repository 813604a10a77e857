"""What a policy is told, and what it decides: how points rank, and where it wants one."""

from collections.abc import Callable

from unified_cache.core.eviction.queue import Rank
from unified_cache.core.history.attempt import Attempt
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

    def may_follow_prompt(self, attempt: Attempt) -> bool:
        """False if the next turn is far likelier to go on from the output than from the prompt."""
        return True

    def place_margin(self, attempt: Attempt, prompt: int, start: int, step: int) -> None:
        """May set `attempt.margin`. Points can be every `step` positions from `start` on."""

    def note_margin(
        self, attempt: Attempt, point: Record, known: int, record_at: Callable[[int], Record]
    ) -> None:
        """A prompt with a margin has its point. The history can record any depth up to `known`."""


class Policy(TierObserver):
    """Only `rank` is required. The constructor's keyword arguments are the operator's options.

    A policy keeps its data for nodes in tables of its own. It observes both tiers, and forgets a
    node in `retiring`.
    """

    placement = Placement()
    keeps_to_stock = True
    """Whether, apart from `rank`, the cache works as SGLang's own does. If not, running requests
    unlock windows and states early, slots are freed in batches, prompts may get margins, clients'
    priorities come before ranks, and in shared memory the ranks of all pools are compared."""
    ranks_across_pools = False
    """Whether pools that share their memory give it up in one common order."""

    def attach(self, device: Tier, host: Tier | None, host_is_exclusive: bool) -> None:
        """Called once, before anything else. An exclusive host has what the device lacks."""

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
