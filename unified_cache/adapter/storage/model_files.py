"""Tells one model's files from another's, wherever they lie, without reading all of the weights."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import snapshot_download

_WEIGHTS = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
_CONFIGS = "config.json", "adapter_config.json"
_SAYS_NOTHING_OF_THE_MODEL = "_name_or_path", "transformers_version"
_READ_WHOLE_BYTES = 1 << 24
_SAMPLES, _SAMPLE_BYTES = 32, 1024


class ModelFiles:
    """Build it when the model is loaded. It reads nothing until it is asked for its digest."""

    def __init__(
        self, name: str, revision: str | None = None, downloads: str | None = None
    ) -> None:
        self._name = name
        self._revision = revision
        self._downloads = downloads
        self._as_loaded = self._listing()

    def digest(self, is_dummy: bool = False) -> str:
        """Raises ValueError, or OSError. Weights with no files here go by their name and revision,
        unless they are only dummies.
        """
        if (files := self._listing()) != self._as_loaded:
            raise ValueError(f"the files of {self._name} have changed since the server loaded them")
        has_weights = any(file.suffix in _WEIGHTS for file in files) or (is_dummy and files)
        named = b"" if has_weights else json.dumps([self._name, self._revision]).encode()
        return _digest(named, files)

    def _listing(self) -> dict[Path, tuple[int, int]]:
        path = Path(self._name)
        try:
            if not path.exists():
                options = {"revision": self._revision, "cache_dir": self._downloads}
                path = Path(snapshot_download(self._name, local_files_only=True, **options))
            return {
                file: (file.stat().st_size, file.stat().st_mtime_ns)
                for file in (sorted(path.iterdir()) if path.is_dir() else [path])
                if (file.name in _CONFIGS or file.suffix in _WEIGHTS) and file.is_file()
            }
        except (OSError, ValueError):
            return {}


def _digest(start: bytes, files: Iterable[Path]) -> str:
    digest = sha256(start)
    for file in files:
        if file.name in _CONFIGS:
            config = json.loads(file.read_bytes())
            for name in _SAYS_NOTHING_OF_THE_MODEL:
                config.pop(name, None)
            digest.update(json.dumps(config, sort_keys=True).encode())
        else:
            with file.open("rb") as opened:
                for piece in _sample(opened, file.stat().st_size, file.suffix):
                    digest.update(piece)
    return digest.hexdigest()


def _sample(file: BinaryIO, size: int, suffix: str) -> Iterator[bytes]:
    yield str(size).encode()
    if size <= _READ_WHOLE_BYTES:
        yield file.read()
        return
    offsets = [size * number // _SAMPLES for number in range(_SAMPLES)]
    if suffix == ".safetensors":
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # the loader's to refuse
            offsets += _tensor_middles(file)
    for offset in offsets:
        file.seek(offset)
        yield file.read(_SAMPLE_BYTES)


def _tensor_middles(file: BinaryIO) -> list[int]:
    """A merged adapter changes only a few tensors. Experts are too many to visit each."""
    length = min(int.from_bytes(file.read(8), "little"), _READ_WHOLE_BYTES)
    return sorted(
        8 + length + sum(tensor["data_offsets"]) // 2
        for name, tensor in json.loads(file.read(length)).items()
        if name != "__metadata__" and ".experts." not in name
    )
