"""Reads a trace from a file."""

from itertools import islice
from pathlib import Path

from unified_cache.traces import files, mooncake
from unified_cache.traces.trace import BLOCK_SIZE, Place, Trace, TraceError


def read_trace(path: Path | str, block_size: int = BLOCK_SIZE, limit: int | None = None) -> Trace:
    """The first `limit` requests, or all. Raises TraceError with the file, line and cause."""
    trace = Trace(block_size)
    for place, row in islice(files.json_lines(Path(path)), limit):
        mooncake.add_request(trace, place, row)
    if not trace:
        raise TraceError(Place(str(path)), "there is no request in it.")
    return trace
