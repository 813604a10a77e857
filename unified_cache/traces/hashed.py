"""Traces that name their blocks, where the block size has to be found."""

from collections.abc import Callable, Iterator

from unified_cache.traces.block_size import BlockSize
from unified_cache.traces.fields import Row
from unified_cache.traces.source import Reading
from unified_cache.traces.timeline import Timeline
from unified_cache.traces.trace import Arrival, Place, Trace

Arrivals = Callable[[Place, Row, BlockSize], Iterator[Arrival]]


class HashedTrace:
    def __init__(self, arrivals: Arrivals, reading: Reading) -> None:
        self._arrivals = arrivals
        self._size = BlockSize(reading.block_size)
        self._timeline = Timeline()

    def __len__(self) -> int:
        return len(self._timeline)

    def add(self, place: Place, row: Row) -> None:
        for arrival in self._arrivals(place, row, self._size):
            self._timeline.add(arrival)

    def finish(self, whole: Place) -> Trace | None:
        if not self._timeline:
            return None
        trace = self._timeline.trace(needs_times=True)
        trace.block_size = self._size.settle(whole, trace.warn)
        return trace
