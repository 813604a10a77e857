"""From a file or standard input to text."""

import codecs
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import cast

from unified_cache.traces.trace import Place, TraceError

STANDARD_INPUT = "-"
UNDECODABLE = "\0"
"""Stands for bytes that are not text. JSON allows it nowhere, so parsing stops at their place."""
CHUNK = 1 << 16
GREATEST_EXPANSION = 200
FREE_EXPANSION = 4 << 20
"""Bytes that gzip data may unpack to whatever its size."""

_GZIP_MAGIC = b"\x1f\x8b"
_MARK_UNDECODABLE = "unified_cache.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


class DamagedFile(Exception):
    """Whoever counts the lines adds the place."""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def text_chunks(path: str) -> Iterator[str]:
    """The content tells the compression and the encoding, not the name."""
    try:
        with _Counted(_open(path)) as file:
            is_packed = file.peek().startswith(_GZIP_MAGIC)
            data = gzip.GzipFile(fileobj=file) if is_packed else file
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), _MARK_UNDECODABLE)
            while chunk := text.read(CHUNK):
                if is_packed and data.tell() > max(FREE_EXPANSION, GREATEST_EXPANSION * file.taken):
                    raise DamagedFile(
                        f"the gzip data unpacks to over {GREATEST_EXPANSION} times its size."
                        " If it really is a trace, unpack it first."
                    )
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DamagedFile(f"the gzip data is damaged or cut short ({error}).") from None
    except OSError as error:
        raise TraceError(Place(name_of(path)), f"cannot be read: {error.strerror}.") from None


def _open(path: str) -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb")


class _Counted(io.BufferedReader):
    """A pipe cannot tell how much has been read from it."""

    taken = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.taken += len(data := super().read(size))
        return data
