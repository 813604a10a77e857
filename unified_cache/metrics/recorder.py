"""Writes a server's traffic as a trace: lengths, times and salted hashes, never tokens.

The scheduler only copies a finished request's tokens. A thread hashes and writes them.
"""

import json
import logging
import os
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from io import FileIO
from itertools import count
from pathlib import Path
from queue import Queue
from time import monotonic, sleep
from typing import NamedTuple

from sglang.srt.runtime_context import get_parallel

from unified_cache.core.tree.key import TOKEN_BYTES, Namespace
from unified_cache.settings import StartupError, read_variables

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SMALLEST_BLOCK = 16
_ID_BITS = 53  # what every JSON reader keeps exactly
_MOST_WAITING_TOKENS = 1 << 24
_REMEMBERED_BLOCKS = 1 << 15
_ENDS_PER_BLOCK = 8
_BLOCKS_BETWEEN_YIELDS = 64


class Extras(NamedTuple):
    """The fields of a line that are left out where they are None."""

    queued_ms: float | None = None
    priority: int | None = None
    retain_seconds: float | None = None
    """It is 0 for a release."""
    tenant: str | None = None
    """Only an id for it is written."""
    breakpoints: tuple[int, ...] | None = None


_NO_EXTRAS = Extras()


class Recorder:
    def __init__(self, path: Path, most_bytes: int, page: int) -> None:
        """Raises OSError if it cannot create a file. One that exists is left alone."""
        self.path, self._file = _create(path)
        self._most_bytes = most_bytes
        self._hasher = _Hasher(-(-_SMALLEST_BLOCK // page) * page)
        self._began = monotonic()
        self._queue: Queue[tuple[float, float, Namespace, array[int], int, Extras]] = Queue()
        self._stopped = self._has_lagged = False
        # Each has one thread that writes to it.
        self._tokens_in = self._tokens_out = 0
        threading.Thread(target=self._write, name="unified-cache-recorder", daemon=True).start()
        logger.info("unified-cache: recording to %s", self.path)

    def now(self) -> float:
        """In milliseconds."""
        return round((monotonic() - self._began) * 1000, 3)

    def add(
        self,
        start: float,
        namespace: Namespace,
        prompt: Sequence[int],
        output: Sequence[int],
        extras: Extras = _NO_EXTRAS,
    ) -> None:
        """A request that was admitted at `start` has just ended. This never waits."""
        if self._stopped:
            return
        if self._tokens_in - self._tokens_out > _MOST_WAITING_TOKENS:
            if not self._has_lagged:
                logger.warning("unified-cache: the recording lags, and leaves requests out.")
            self._has_lagged = True
            return
        tokens = array("q", prompt) + array("q", output)
        self._tokens_in += len(tokens)
        self._queue.put((start, self.now(), namespace, tokens, len(prompt), extras))

    def wait(self) -> None:
        """Return once everything added so far has been dealt with."""
        self._queue.join()

    def _write(self) -> None:
        written = 0
        while True:
            start, end, namespace, tokens, prompt, extras = self._queue.get()
            if not self._stopped:
                tenant = None if extras.tenant is None else self._hasher.id_of(extras.tenant)
                more = extras._asdict() | {"tenant": tenant}
                row = {
                    "recording_version": FORMAT_VERSION,
                    "timestamp": start,
                    "end_timestamp": end,
                    "input_length": prompt,
                    "output_length": len(tokens) - prompt,
                    **self._hasher.describe(namespace, tokens, prompt),
                    **{name: value for name, value in more.items() if value is not None},
                }
                line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
                written += self._append(line, written)
            self._tokens_out += len(tokens)
            self._queue.task_done()

    def _append(self, line: bytes, written: int) -> int:
        if written + len(line) > self._most_bytes:
            self._stop("it has reached its size cap", written)
            return 0
        try:
            done = 0
            while done < len(line):
                done += self._file.write(line[done:])
        except OSError as error:
            self._stop(str(error.strerror), written)
            return 0
        return len(line)

    def _stop(self, cause: str, written: int) -> None:
        self._stopped = True
        with suppress(OSError), self._file:
            self._file.truncate(written)  # to whole lines
        logger.warning("unified-cache: stopped recording to %s: %s.", self.path, cause)


class _Hasher:
    """An id is a keyed hash of a whole prefix. The key is never stored: no guess can be tested."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._key = secrets.token_bytes(32)
        # A block's id -> the prompts and outputs that ended inside the next block: how far, and id.
        self._ends: OrderedDict[int, dict[int, int]] = OrderedDict()

    def id_of(self, tenant: str) -> int:
        return _id(blake2b(ascii(tenant).encode(), key=self._key, digest_size=8))

    def describe(
        self, namespace: Namespace, tokens: "array[int]", prompt: int
    ) -> dict[str, object]:
        block, data = self._block, memoryview(tokens).cast("B")
        scope = blake2b(ascii(namespace).encode(), key=self._key).digest()
        state = blake2b(key=scope, digest_size=8)

        def id_at(start: int, end: int) -> int:
            ahead = state.copy()
            ahead.update(data[start * TOKEN_BYTES : end * TOKEN_BYTES])
            return _id(ahead)

        whole: list[int] = []
        partial: dict[int, int] = {}
        continued, new_ends, before = None, [], _id(state)
        for start in range(0, len(tokens), block):
            if (ends := self._ends.get(before)) is not None:
                for name, length in sorted(ends.items(), key=lambda end: end[1]):
                    if start + length <= prompt and id_at(start, start + length) == name:
                        continued = name
            for end in (prompt, len(tokens)):
                if start < end < start + block:
                    partial[end] = id_at(start, end)
                    new_ends.append((before, partial[end], end - start))
            if start + block <= len(tokens):
                state.update(data[start * TOKEN_BYTES : (start + block) * TOKEN_BYTES])
                whole.append(before := _id(state))
                if not len(whole) % _BLOCKS_BETWEEN_YIELDS:
                    sleep(0)  # or the scheduler would wait milliseconds for the interpreter
        for new_end in new_ends:
            self._remember(*new_end)

        def last(end: int) -> list[int]:
            return [partial[end]] if end in partial else []

        return {
            "block_size": block,
            "hash_ids": whole[: prompt // block] + last(prompt),
            "output_hash_ids": whole[prompt // block :] + last(len(tokens)),
            "continues": continued,
        }

    def _remember(self, block: int, name: int, length: int) -> None:
        ends = self._ends.setdefault(block, {})
        self._ends.move_to_end(block)
        ends[name] = length
        if len(ends) > _ENDS_PER_BLOCK:
            del ends[next(iter(ends))]
        if len(self._ends) > _REMEMBERED_BLOCKS:
            self._ends.popitem(last=False)


def _id(state: blake2b) -> int:
    return int.from_bytes(state.digest()) >> (64 - _ID_BITS)


def _create(path: Path) -> tuple[Path, FileIO]:
    """A server that restarts must neither fail nor lose its last recording."""
    stem, numbers = path.stem, count(1)
    while True:
        try:
            return path, FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w")
        except FileExistsError:
            path = path.with_stem(f"{stem}.{next(numbers)}")


def open_recorder(page: int) -> Recorder | None:
    """If the operator has asked for a recording."""
    variables = read_variables()
    if not (name := variables.record):
        return None
    path = Path(os.path.expanduser(name))
    if name.endswith("/") or os.path.isdir(path):
        raise StartupError(f"UNIFIED_CACHE_RECORD names the folder {name}. Give a file's path.")
    # Each data-parallel replica has a cache and traffic of its own, and so a trace of its own.
    with suppress(RuntimeError):  # outside a server there are no ranks
        if (replica := get_parallel().dp_rank) is not None:
            path = path.with_stem(f"{path.stem}.dp{replica}")
    try:
        return Recorder(path, variables.record_max_mib << 20, page)
    except OSError as error:
        raise StartupError(
            f"cannot record to {path}: {error.strerror}. Check UNIFIED_CACHE_RECORD."
        ) from None
