"""Mooncake's format: an object for each request, with its lengths and the ids of its blocks."""

from collections.abc import Iterator

from unified_cache.traces import fields
from unified_cache.traces.block_size import BlockSize
from unified_cache.traces.trace import Arrival, Place, TraceError

FORMAT_VERSION = 1
"""Of the lines that a server records."""


def arrivals(place: Place, row: fields.Row, size: BlockSize) -> Iterator[Arrival]:
    if fields.whole(version := row.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise TraceError(
            place,
            f"format_version is {fields.quote(version)}, and this release reads {FORMAT_VERSION}."
            " Upgrade unified-cache.",
        )
    tokens = fields.length(place, row, "input_length", least=1)
    output = fields.length(place, row, "output_length", least=0)
    ids = fields.block_ids(place, row)
    size.state(place, row)
    size.fit(place, tokens, len(ids))
    yield Arrival(place, fields.time(place, row, "timestamp"), tokens, output, ids)
