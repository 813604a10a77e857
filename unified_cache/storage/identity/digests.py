"""The SHA-256 of whole files, worked out in the background and remembered on disk.

All ranks on a machine want the same digests. Each file's note is locked while it is hashed, so the
ranks share out the work and read each file once between them.
"""

import fcntl
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from sglang.srt.environ import envs

from unified_cache.storage.identity.model_files import File

logger = logging.getLogger(__name__)

_THREADS = 4
# A thread needs the GIL twice for each piece, and a busy scheduler yields it only every 5 ms.
_PIECE_BYTES = 1 << 25
# So little is hashed at once, with no thread.
_QUICK_BYTES = 1 << 25
# Two writes within one tick of a file system's clock leave the same times.
_SETTLED_NS = 2 * 10**9
_SHA256 = re.compile("[0-9a-f]{64}")
CONFIGS = "config.json", "adapter_config.json"
_SAYS_NOTHING_OF_THE_MODEL = "_name_or_path", "transformers_version"


class Digests:
    """Starts as it is built. A file that has changed since it was listed gets no digest."""

    def __init__(self, files: Iterable[File], known: Mapping[File, str] | None = None) -> None:
        self.found: dict[File, str] = {}
        self.faults: dict[File, str] = {}
        self._files = list(dict.fromkeys(files))
        self._is_cancelled = False
        self._notes = Path(envs.SGLANG_CACHE_DIR.get()).expanduser() / "unified-cache" / "digests"
        self._started = time.monotonic()
        for file in self._files:
            if (
                digest := (known or {}).get(file)
                or _name_on_the_hub(file)
                or self._remembered(file)
            ):
                self.found[file] = digest
        left = [file for file in self._files if file not in self.found]
        self.bytes_to_read = sum(file.size for file in left)
        if self.bytes_to_read <= _QUICK_BYTES:
            self._work(left)
            return
        for number in range(_THREADS):
            share = left[number::_THREADS]
            name = "unified-cache-storage-digests"
            threading.Thread(target=self._work, args=[share], name=name, daemon=True).start()

    @property
    def is_done(self) -> bool:
        return len(self.found) + len(self.faults) == len(self._files)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def cancel(self) -> None:
        self._is_cancelled = True

    def _work(self, files: list[File]) -> None:
        taken_by_others = [file for file in files if not self._settle(file, waits=False)]
        for file in taken_by_others:
            self._settle(file, waits=self.bytes_to_read > _QUICK_BYTES, or_alone=True)

    def _settle(self, file: File, waits: bool, or_alone: bool = False) -> bool:
        """Return False if another process is hashing the file."""
        note = self._open_note(file)
        try:
            if note is not None and not _lock(note, waits) and not or_alone:
                return False
            is_settled = time.time_ns() - file.changed_ns > _SETTLED_NS
            digest = self._remembered(file) or self._hash(file)
            if note is not None and is_settled:
                with suppress(OSError):  # the next start reads the file again
                    os.pwrite(note, digest.encode(), 0)
            self.found[file] = digest
        except (OSError, ValueError) as error:
            self.faults[file] = f"{file.path}: {getattr(error, 'strerror', None) or error}"
        finally:
            if note is not None:
                os.close(note)
        return True

    def _note(self, file: File) -> Path:
        return self._notes / sha256(repr((os.fspath(file.path), *file[1:])).encode()).hexdigest()

    def _open_note(self, file: File) -> int | None:
        if not file.has_weights:
            return None
        try:
            self._notes.mkdir(mode=0o700, parents=True, exist_ok=True)
            return os.open(self._note(file), os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            _warn_once(f"{self._notes}: {error.strerror}")
            return None

    def _remembered(self, file: File) -> str | None:
        with suppress(OSError, ValueError):
            if _SHA256.fullmatch(digest := self._note(file).read_text()):
                return digest
        return None

    def _hash(self, file: File) -> str:
        digest = sha256()
        if file.path.name in CONFIGS:
            digest.update(plain_config(file.path))
        else:
            piece = memoryview(bytearray(min(file.size + 1, _PIECE_BYTES)))
            with file.path.open("rb", buffering=0) as opened:
                while not self._is_cancelled and (size := opened.readinto(piece)):
                    digest.update(piece[:size])
        if self._is_cancelled:
            raise ValueError("it is no longer wanted")
        if File.at(file.path) != file:
            raise ValueError("it has changed since the server loaded it")
        return digest.hexdigest()


def digest_of(description: object) -> str:
    return sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def plain_config(path: Path) -> bytes:
    """The same however it was saved, and wherever from."""
    config = json.loads(path.read_bytes())
    if isinstance(config, dict):
        for name in _SAYS_NOTHING_OF_THE_MODEL:
            config.pop(name, None)
    return json.dumps(config, sort_keys=True).encode()


def _name_on_the_hub(file: File) -> str | None:
    """The hub's cache links each large file to a blob that is named by its SHA-256. It makes the
    link last, so a blob that is newer has been written to since.
    """
    with suppress(OSError):
        blob = file.path.readlink()
        is_blob = blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name)
        if file.has_weights and is_blob and file.modified_ns <= file.path.lstat().st_mtime_ns:
            return blob.name
    return None


def _lock(note: int, waits: bool) -> bool:
    try:
        fcntl.flock(note, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError:  # another holds it, or the file system has no locks
        return False
    return True


@cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "unified-cache: each start will hash the weights again, since their digests cannot be kept"
        " in %s. Set SGLANG_CACHE_DIR to a folder that the server can write to.",
        cause,
    )
