"""What is remembered of one resume point."""

from enum import IntEnum

from unified_cache.core.untracked import Untracked


class Kind(IntEnum):
    """Why a resume point is where it is."""

    CHUNK_END = 0
    PROMPT_END = 1
    OUTPUT_END = 2
    FORK = 3


class Record(Untracked):
    """It belongs to the content, so it outlives the slots, as a ghost entry does in ARC."""

    depth: int
    kind: Kind
    block_hash: int
    """Of the whole blocks before the point, which a request that resumes here need not hash."""
    reuses: int = 0
    lost_to: int | None = None
    """The pool that was short when the point was last evicted."""
    turn: int = 0
    margin_gain: int = 0
    """The tokens that a margin saves a request with this origin. Negative if it costs them."""
    policy_data: object = None
    """Here and not in a table of the policy's, so that it is forgotten with the record."""
