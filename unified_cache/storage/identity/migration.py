"""Finds the objects that release 0.1 stored, for an operator who vouches for them.

That release sampled the weights and left the byte order out, so its names may stand for the KV of
more than one model. Everything here must go on giving exactly the names that it gave.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from unified_cache.settings import read_variables
from unified_cache.storage.identity.digests import CONFIGS, digest_of, plain_config
from unified_cache.storage.identity.model_files import Launch, Source

VARIABLE = "UNIFIED_CACHE_MIGRATE_STORE"

_FLAGS = "dtype", "json_model_override_args", "kv_cache_dtype", "model_impl", "quantization"
_WEIGHTS = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
_READ_WHOLE_BYTES = 1 << 24
_SAMPLES, _SAMPLE_BYTES = 32, 1024


def vouched_identities() -> list[str]:
    return read_variables().migrate_store.replace(",", " ").split()


def former_fingerprints(
    launch: Launch, common: Mapping[str, object], version: str | None
) -> dict[str | None, str]:
    """By adapter. Raises OSError or ValueError if the launch's files cannot be read."""
    settings, draft = launch.settings, launch.loads.get("draft")
    is_dummy, scales = settings["load_format"] == "dummy", settings["quantization_param_path"]
    base = digest_of(
        {
            **common,
            "files": _sampled(launch.loads["model"].source, is_dummy),
            "is_dummy": is_dummy,
            "flags": {name: settings[name] for name in _FLAGS},
            "kv_scales": scales and sha256(Path(scales).read_bytes()).hexdigest(),
            "speculation": settings["speculative_algorithm"],
            "draft": draft and _sampled(draft.source, is_dummy),
        }
    )
    parts: dict[str | None, str | None] = {None: None}
    for lora_id, load in launch.adapters.items():
        parts[lora_id] = _sampled(load.source, False)
    return {key: json.dumps([base, version, part]) for key, part in parts.items()}


def _sampled(source: Source, is_dummy: bool) -> str:
    root = source.folder(source.downloads, is_whole=True)
    paths = [] if root is None else sorted(root.iterdir()) if root.is_dir() else [root]
    paths = [p for p in paths if (p.name in CONFIGS or p.suffix in _WEIGHTS) and p.is_file()]
    has_weights = any(path.suffix in _WEIGHTS for path in paths) or (is_dummy and paths)
    digest = sha256(b"" if has_weights else json.dumps([source.name, source.revision]).encode())
    for path in paths:
        if path.name in CONFIGS:
            digest.update(plain_config(path))
        else:
            with path.open("rb") as file:
                for piece in _samples(file, path.stat().st_size, path.suffix):
                    digest.update(piece)
    return digest.hexdigest()


def _samples(file: BinaryIO, size: int, suffix: str) -> Iterator[bytes]:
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
    length = min(int.from_bytes(file.read(8), "little"), _READ_WHOLE_BYTES)
    return sorted(
        8 + length + sum(tensor["data_offsets"]) // 2
        for name, tensor in json.loads(file.read(length)).items()
        if name != "__metadata__" and ".experts." not in name
    )
