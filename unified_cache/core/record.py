"""What is remembered of one resume point."""

from enum import IntEnum


class Kind(IntEnum):
    """Why a resume point is where it is."""

    CHUNK_END = 0
    PROMPT_END = 1
    OUTPUT_END = 2
    FORK = 3


class Record:
    """It belongs to the content, so it outlives the slots, as a ghost entry does in ARC."""

    __slots__ = ("block_hash", "depth", "kind", "lost_to", "policy_data", "reuses", "turn")

    def __init__(self, depth: int, kind: Kind, block_hash: int) -> None:
        self.depth = depth
        self.kind = kind
        # Of the whole blocks before the point, which a request that resumes here need not hash.
        self.block_hash = block_hash
        self.reuses = 0
        # The pool that was short when the point was last evicted.
        self.lost_to: int | None = None
        self.turn = 0
        # Here and not in a table of the policy's, so that it is forgotten with the record.
        self.policy_data: object = None
