"""From a file, a folder or standard input to text."""

import codecs
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import IO, Any

from unified_cache.traces.trace import Place, TraceError

STANDARD_INPUT = "-"
UNDECODABLE = "\0"
"""Stands for bytes that are not text. JSON allows it nowhere, so parsing stops at their place."""
CHUNK = 1 << 16
GREATEST_EXPANSION = 200
FREE_EXPANSION = 4 << 20
"""Bytes that gzip data may unpack to whatever its size."""

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_MAGIC = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}
_MARK_UNDECODABLE = "unified_cache.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


class DamagedFile(Exception):
    """Whoever counts the lines adds the place."""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def files_at(path: str) -> list[str]:
    """The path itself, or a folder's JSON files in order of name."""
    if path == STANDARD_INPUT or not os.path.isdir(path):
        return [path]
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise TraceError(Place(path), f"cannot be read: {error.strerror}.") from None
    found = [
        os.path.join(path, name)
        for name in names
        if name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not name.startswith(".")
    ]
    if not found:
        raise TraceError(Place(path), f"the folder has no file ending in {', '.join(_SUFFIXES)}.")
    return found


def text_chunks(path: str) -> Iterator[str]:
    """The content tells the compression and the encoding, not the name."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb") as raw:
            yield from _decode(_unpack(_Source(raw)))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DamagedFile(f"the gzip data is damaged or cut short ({error}).") from None
    except OSError as error:
        place = Place(name_of(path))
        raise TraceError(place, f"cannot be read: {error.strerror}.") from None


class _Source(io.RawIOBase):
    """Shows its first bytes and counts those taken, which a pipe cannot."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self.head, self.taken = raw, raw.read(len(_GZIP_MAGIC)), 0

    def readinto(self, buffer: Any) -> int:
        data = self.head[self.taken : self.taken + len(buffer)]
        data += self._raw.read(len(buffer) - len(data))
        buffer[: len(data)] = data
        self.taken += len(data)
        return len(data)


def _unpack(source: _Source) -> Iterator[bytes]:
    stream = gzip.GzipFile(fileobj=source, mode="rb") if source.head == _GZIP_MAGIC else source
    unpacked = 0
    for chunk in iter(partial(stream.read, CHUNK), b""):
        unpacked += len(chunk)
        if unpacked > max(FREE_EXPANSION, GREATEST_EXPANSION * source.taken):
            raise DamagedFile(
                f"the gzip data unpacks to over {GREATEST_EXPANSION} times its size."
                " If it really is a trace, unpack it first."
            )
        yield chunk


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    head = next(chunks, b"")
    for magic, kind in _OTHER_MAGIC.items():
        if head.startswith(magic):
            raise DamagedFile(f"this is {kind}. Give JSON, plain or gzipped.")
    bytes_to_text = codecs.getincrementaldecoder(json.detect_encoding(head))(_MARK_UNDECODABLE)
    decoder = io.IncrementalNewlineDecoder(bytes_to_text, translate=True)
    yield decoder.decode(head)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)
