"""The time by which lifetimes end. Every rank reads the same."""

from time import monotonic

from unified_cache.adapter.ranks import Ranks

TAG = int.from_bytes(b"UcTm")
# A pipeline stage reads the clock once for each request of a batch before the next stage does.
LAG = 1 << 14


class SharedClock:
    """It counts milliseconds, at the pace of the slowest rank."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._start = monotonic()

    def local(self) -> int:
        """This rank's reading, which must decide nothing before it has been through `agree`."""
        return int(1000 * (monotonic() - self._start))

    def agree(self, earlier: list[int]) -> tuple[int, list[int]]:
        """The time now, and that of some earlier readings. All ranks must call it together."""
        now, *agreed = self._ranks.agree([self.local(), *earlier])
        return now, agreed
