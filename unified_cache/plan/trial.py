"""One launch line, replayed."""

from collections.abc import Mapping
from typing import NamedTuple

from unified_cache.launch.line import Line
from unified_cache.names import BACKEND
from unified_cache.plan.splits import Split

CACHE_FLAG, SHARED_FLAG = "--radix-cache-backend", "--enable-unified-memory"
LIMIT_FLAG = "--max-running-requests"


class Candidate(NamedTuple):
    line: Line
    is_ours: bool
    memory: int
    limit: int | None = None
    """The running limit that was added to the line, in each replica."""

    @property
    def cache(self) -> str:
        return BACKEND if self.is_ours else "stock"


class Trial(NamedTuple):
    """It has a hit rate, or else the reason why that server cannot serve the trace."""

    candidate: Candidate
    split: Split = Split(0)
    """As SGLang has sized the pools. On shared memory the sizes are only nominal."""
    room: int = 0
    """How many requests the server can run at once."""
    hit_rate: float | None = None
    computed: int = 0
    """Prompt tokens that were not hits."""
    misses: Mapping[str, int] | None = None
    """Those by reason. Stock's cache tells none."""
    mean_running: float = 0
    most_running: int = 0
    failure: str | None = None
    has_stopped: bool = False
    """The failure is one that would have stopped the server."""

    @property
    def is_shared(self) -> bool:
        return self.candidate.line.has(SHARED_FLAG)

    @property
    def shown(self) -> str:
        if self.hit_rate is None:
            return "stopped" if self.has_stopped else "too small"
        return f"{self.hit_rate:.1%}"


def with_cache(line: Line, is_ours: bool) -> Line:
    if is_ours and (CACHE_FLAG, BACKEND) in line.groups():
        return line
    return line.plus(CACHE_FLAG, BACKEND) if is_ours else line.without(CACHE_FLAG)
