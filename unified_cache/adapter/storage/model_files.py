"""Lists the files that decide what a model computes, wherever they lie. It reads no weights."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from huggingface_hub import snapshot_download

from unified_cache.core.stored import NAME_PREFIX

WEIGHTS = ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz"
_CONFIGS_AND_CODE = ".json", ".yaml", ".yml", ".py"
# Copies of one model differ in these, and no loader reads them. A key is made of token ids, so the
# tokenizer is among them.
_UNREAD_FOLDERS = ".", "__pycache__", "checkpoint-", "global_step", "metal", "onnx", "original"
_UNREAD_FILES = (
    *(".", NAME_PREFIX, "generation_config."),
    *("tokenizer.", "tokenizer_config.", "vocab.", "added_tokens.", "special_tokens_map."),
    *(
        "chat_template.",
        "optimizer.",
        "scheduler.pt",
        "rng_state",
        "trainer_state.",
        "training_args.",
    ),
)
_MOST_ENTRIES = 100_000


class File(NamedTuple):
    """A file as it was at one moment. Any write changes `changed_ns`, which nobody can set back."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def has_weights(self) -> bool:
        return self.path.suffix in WEIGHTS


class Source(NamedTuple):
    """A folder, a file, or a model's name on the hub."""

    name: str
    revision: str | None = None
    downloads: str | None = None

    def folder(self, downloads: str | None, is_whole: bool = False) -> Path | None:
        """SGLang downloads only the part of a repository that it needs."""
        with suppress(OSError, ValueError):
            if os.path.exists(self.name):
                return Path(self.name).absolute()
            options = {"revision": self.revision, "cache_dir": downloads}
            needed: list[str] | None = None if is_whole else []
            return Path(
                snapshot_download(
                    self.name, local_files_only=True, allow_patterns=needed, **options
                )
            )
        return None

    def files(self) -> dict[str, File]:
        """By their names within the model. Empty if they are not all on this machine."""
        files: dict[str, File] = {}
        try:
            # --download-dir takes the weights, and the config stays in the hub's own cache.
            for folder in filter(None, dict.fromkeys(map(self.folder, (None, self.downloads)))):
                for name, path in _listing(folder):
                    if (file := File.at(path)).has_weights or name not in files:
                        files[name] = file
        except OSError:
            return {}
        return files


def _listing(root: Path) -> Iterator[tuple[str, Path]]:
    if root.is_file():
        yield "", root
        if (config := root.with_name("config.json")).is_file():
            yield config.name, config
        return
    entries = 0
    for parent, folders, names in os.walk(root, followlinks=True):
        if (entries := entries + len(folders) + len(names)) > _MOST_ENTRIES:
            raise OSError(f"{root} has too many files")
        folders[:] = (name for name in folders if not name.startswith(_UNREAD_FOLDERS))
        for name in names:
            path = Path(parent, name)
            is_read = path.suffix in WEIGHTS + _CONFIGS_AND_CODE
            if is_read and not name.startswith(_UNREAD_FILES) and path.is_file():
                yield path.relative_to(root).as_posix(), path
