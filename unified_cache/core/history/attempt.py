"""What is known of one admission of a request. A retraction ends it, and another begins."""

from unified_cache.core.history.history import Chain
from unified_cache.core.tree.node import Kind, Node, Record
from unified_cache.core.tree.slots import Untracked


class Attempt(Untracked):
    """Any part may read a field, but only one module writes it. Depths count key positions."""

    # Written by cache/admit.py, at each match while the request waits
    priority: int = 0
    limit: int = 0
    """How deep the scheduler let it match."""
    offered: int = 0
    """Where the device could resume it."""
    awaited: Node | None = None
    """The point that its last match found."""
    kv_depth: int = 0
    """How deep cached FULL KV matches."""
    skipped_fork: int = 0
    """A fork that gets no checkpoint this time."""
    skipped_end: int = 0
    """The prompt's end, if a fork takes its checkpoint."""
    followed_to: int = 0
    """Where waiting requests will resume from it, so that it must take a checkpoint."""
    breakpoints: tuple[range, ...] = ()
    """For each checkpoint that its client wants, the depths at which one will do."""

    # Written by cache/checkpoint.py
    generated: int = 0
    """How long the output was, once the request has finished."""

    # Written by cache/finish.py
    is_cut_short: bool = False
    """Whether it has ended before its prefill did."""

    # Written by core/history/usage.py, from the history
    length: int = 0
    """The prompt's length."""
    hit: int = 0
    """Where it resumes."""
    seen: int = 0
    """How deep it matches any request in the history."""
    fork: int = 0
    """Where it parts from other requests. Past the hit, that deserves a checkpoint."""
    origin: Record | None = None
    """Where it would resume if nothing were ever evicted."""
    turn: int = 0
    """How many turns of its conversation came before it."""
    chain: Chain | None = None
    admitted: bool = False
    mark: int = 0
    """The number that stands for it in the history, once it is admitted."""
    follows: int = 0
    """The mark of the last request that passed the deepest whole block of what was `seen`."""
    once_cached: int = 0
    """How much of what was `seen` has ever been cached as KV."""
    resumes_output: bool = False
    """Whether its hit is the end of an output, which its client has thus sent back."""
    point: Node | None = None
    """Where it resumed, or has taken its latest checkpoint."""
    output: int = 0
    """How much of its output could be cached."""

    # Written by core/policies/adaptive/
    prompt: int = 0
    """Where the prompt ends. `length` may lack its last token."""
    last_point: int = 0
    """The last position in the prompt at which a point can be."""
    step: int = 0
    """How far apart such positions are. It is 0 if the policy has no choice."""
    margin_depth: int = 0
    """An earlier one at which a request must be able to resume, if any."""
    prompt_end: Record | None = None

    def is_breakpoint(self, depth: int) -> bool:
        return any(depth in depths for depths in self.breakpoints)

    def is_known_fork(self, fork: int) -> bool:
        """Whether two other requests have parted there, or deeper."""
        origin = self.origin
        return origin is not None and origin.depth >= fork and origin.kind == Kind.FORK

    @property
    def lost_to_eviction(self) -> int:
        """How many tokens it computes again that it could once have resumed after."""
        origin = self.origin
        depth = origin.depth if origin is not None and origin.lost_to is not None else 0
        lost = max(depth - self.hit, self.once_cached - self.kv_depth)
        return max(min(lost, self.limit - self.hit), 0)  # prompt logprobs forbid a hit
