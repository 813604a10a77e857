"""One request's way through the cache, from its match to its release."""

from dataclasses import dataclass, field

from unified_cache.core.history import Record
from unified_cache.core.node import Node


@dataclass(slots=True)
class Visit:
    """All depths count key positions."""

    priority: int = 0
    admitted: bool = False

    hit: int = 0
    """Where it resumes."""
    kv_depth: int = 0
    """How deep cached FULL KV matches."""
    seen: int = 0
    """How deep any remembered request matches."""
    origin: Record | None = None
    """Where it would resume if nothing were ever evicted."""
    fork: int = 0
    """Where it parts from other requests. Past the hit, that deserves a checkpoint."""

    chain: list[int] = field(default_factory=list)
    noted: int = 1
    """How much of the chain the history has been told."""
    counted_at: Node | None = None
