"""From a file to its records, whether it is JSON or a server's output."""

import re
from collections.abc import Callable, Iterator
from itertools import chain

from unified_cache.traces import entries, files, lengths, server_output
from unified_cache.traces.fields import Row
from unified_cache.traces.notes import Notes
from unified_cache.traces.trace import Place, TraceError

_HEAD = 200
# A "[" also opens the time in front of a log line.
_JSON = re.compile(r"[\s,\ufeff]*(?:\{|\[[\s,\ufeff]*(?:[\[\]{]|\Z)|\Z)")


class NoRecords(TraceError):
    """The file is text, but neither JSON nor a log of requests."""


def rows(
    path: str, notes: Notes, warn: Callable[[Place, str], None]
) -> Iterator[tuple[Place, Row]]:
    name, rest, head = files.name_of(path), files.text_chunks(path), ""
    while len(head.lstrip()) < _HEAD and (more := entries.read_more(Place(name, 1), head, rest)):
        head += more
    chunks = chain([head], rest)
    is_binary = head.count(files.UNDECODABLE) > len(head) // 16
    if is_binary or (_JSON.match(head) and not server_output.is_start(head)):
        yield from entries.entries(name, chunks, warn)
    elif not (yield from server_output.records(name, chunks, notes)):
        if fault := lengths.fault_of_table(head):
            raise NoRecords(Place(name), fault)
        try:
            next(entries.entries(name, iter([head]), warn))
        except TraceError as error:
            hint = "Nor has it any line of SGLang's --log-requests."
            raise NoRecords(error.place, f"{error.cause} {hint}") from None
