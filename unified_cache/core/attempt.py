"""One admission of a request, from its match to its release. A retraction begins another."""

from dataclasses import dataclass

from unified_cache.core.history import Chain
from unified_cache.core.node import Node
from unified_cache.core.record import Record


@dataclass(slots=True)
class Attempt:
    """All depths count key positions."""

    priority: int = 0
    admitted: bool = False

    hit: int = 0
    """Where it resumes."""
    limit: int = 0
    """How deep the scheduler let it match."""
    offered: int = 0
    """Where the device could resume it."""
    kv_depth: int = 0
    """How deep cached FULL KV matches."""
    seen: int = 0
    """How deep any remembered request matches."""
    origin: Record | None = None
    """Where it would resume if nothing were ever evicted."""
    fork: int = 0
    """Where it parts from other requests. Past the hit, that deserves a checkpoint."""
    passed_fork: int = 0
    """A fork that gets no checkpoint this time."""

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
