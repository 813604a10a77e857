"""From a file to JSON values, each with its place."""

import gzip
import json
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from unified_cache.traces.trace import Place, TraceError

LONGEST_LINE = 64 << 20
_GZIP_MAGIC = b"\x1f\x8b"


def json_lines(path: Path) -> Iterator[tuple[Place, Any]]:
    """Blank lines are skipped. The content tells whether it is gzipped, not the name."""
    for place, line in _lines(path):
        if line.strip():
            yield place, _parse(place, line)


def _lines(path: Path) -> Iterator[tuple[Place, bytes]]:
    place = Place(str(path))
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            for number in count(1):
                place = Place(place.file, number)
                if not (line := stream.readline(LONGEST_LINE + 1)):
                    return
                if len(line) > LONGEST_LINE:
                    raise TraceError(place, f"the line is longer than {LONGEST_LINE >> 20} MiB.")
                yield place, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(place, f"the gzip data is damaged or cut short ({error}).") from None
    except OSError as error:
        raise TraceError(place, f"cannot be read: {error.strerror}.") from None


def _parse(place: Place, line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        cause = "not UTF-8 text"
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}, column {error.colno})"
    except (ValueError, RecursionError):
        cause = "a number is too long, or the nesting too deep"
    raise TraceError(place, f"{cause}. A trace has one JSON object on each line.")
