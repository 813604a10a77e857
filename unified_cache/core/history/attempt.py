"""One admission of a request, from its match to its release. A retraction begins another."""

from unified_cache.core.history.history import Chain
from unified_cache.core.tree.node import Kind, Node, Record
from unified_cache.core.tree.slots import Untracked


class Margin(Untracked):
    """The last position at which a prompt can leave a point is `late`, close to its end."""

    early: int
    late: int
    is_kept: bool
    """Whether the point must serve a request that resumes at `early`."""


class Attempt(Untracked):
    """All depths count key positions."""

    priority: int = 0
    admitted: bool = False
    mark: int = 0
    """Stands for it in the history, once it is admitted."""

    hit: int = 0
    """Where it resumes."""
    resumes_output: bool = False
    """Whether that is the end of an output, which its client has thus sent back."""
    limit: int = 0
    """How deep the scheduler let it match."""
    offered: int = 0
    """Where the device could resume it."""
    awaited: Node | None = None
    """The point that its last match found."""
    kv_depth: int = 0
    """How deep cached FULL KV matches."""
    seen: int = 0
    """How deep any remembered request matches."""
    follows: int = 0
    """The mark of the last request that passed the deepest whole block of that."""
    once_cached: int = 0
    """How much of that has ever been cached as KV. The rest is being computed, or never was."""
    origin: Record | None = None
    """Where it would resume if nothing were ever evicted."""
    fork: int = 0
    """Where it parts from other requests. Past the hit, that deserves a checkpoint."""
    passed_fork: int = 0
    """A fork that gets no checkpoint this time."""
    passed_end: int = 0
    """The prompt's end, if a fork takes its checkpoint."""
    margin: Margin | None = None

    length: int = 0
    """Of the prompt."""
    generated: int = 0
    """How long the output was, once the request has finished."""
    output: int = 0
    """How much of that could be kept."""

    turn: int = 0
    """How many turns of its conversation came before it."""
    prompt_end: Record | None = None

    chain: Chain | None = None
    point: Node | None = None
    """Where it resumed, or has stored its latest checkpoint."""

    def is_third_at(self, fork: int) -> bool:
        """Whether two other requests have parted there, or deeper."""
        origin = self.origin
        return origin is not None and origin.depth >= fork and origin.kind == Kind.FORK

    @property
    def lost_to_eviction(self) -> int:
        """How many tokens it computes again that it could once have resumed after."""
        origin = self.origin
        depth = origin.depth if origin is not None and origin.lost_to is not None else 0
        return max(depth - self.hit, self.once_cached - self.kv_depth, 0)

    @property
    def kept_margin(self) -> int:
        """Where its prompt must be resumable at the latest, or 0."""
        return self.margin.early if self.margin is not None and self.margin.is_kept else 0
