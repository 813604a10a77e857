"""What a launch line loads: the files, and the settings that change what KV comes of them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from huggingface_hub import snapshot_download
from sglang.srt.arg_groups.fields.model import Model as ModelFlags
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_lora
from sglang.srt.server_args import ServerArgs

from unified_cache.storage.format import NAME_PREFIX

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


# These read all of a model's safetensors files, and differ only in speed.
_PLAIN_FORMATS = (
    "auto",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "layered",
)
_OTHER_LOCAL_FORMATS = "pt", "mistral", "gguf", "bitsandbytes", "flash_rl", "sharded_state", "dummy"
_TOP_SAFETENSORS = re.compile(r"model[^/]*\.safetensors")
_LOADERS_SPEED = {
    *("enable_multithread_load", "num_threads", "max_inflight_bytes", "enable_gds"),
    *("concurrency", "memory_limit", "distributed"),
}
# Every flag in SGLang's group for the model counts, so a new one does too, but for these.
_SAME_KV = (
    *("model_path", "revision", "download_dir", "load_format", "model_loader_extra_config"),
    *("weight_loader_", "weight_cache_", "remote_instance_", "modelexpress_", "startup_weight_"),
    *("engine_info_", "checkpoint_engine_", "custom_weight_loader", "delete_ckpt_"),
    *("model_checksum", "modelopt_checkpoint_save_path", "modelopt_export_path", "context_length"),
)
# From its other groups: they choose weights, or change what is computed or how it is kept.
_OTHER_KV = (
    *("kt_method", "kt_num_gpu_experts", "kt_max_deferred_experts_per_token"),
    *("enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_deepseek_v4_fp4_indexer"),
    *("enable_flashindexer", "enable_encoder_swa_bounded_replay", "dllm_algorithm", "enable_mis"),
    *("lora_target_modules", "experts_shared_outer_loras", "enable_multi_layer_eagle"),
    *("speculative_algorithm", "speculative_draft_model_quantization"),
    *("speculative_draft_kv_cache_dtype", "speculative_draft_window_size"),
    *("speculative_draft_sink_size", "enable_decoder_swa_bounded_replay"),
)
# Variables that choose the KV's byte order. SGLang tags the host's pools for only some of them.
_BYTE_ORDER = re.compile(r"SGLANG_\w*(KV\w*_LAYOUT|HND_KVCACHE)")
# These count by the bytes that they lead to.
_PATHS = (
    *("quantization_param_path", "modelopt_checkpoint_restore_path", "rl_quant_profile"),
    *("decrypted_config_file", "decrypted_draft_config_file", "kt_weight_path", "uno_lora_path"),
)


class Load(NamedTuple):
    """One set of files, as it was when the server had read it."""

    source: Source
    format: str
    files: dict[str, File]
    doubt: str | None
    """Why the files may not be what the server has."""


def loaded(source: Source, load_format: str | None, before: dict[str, File]) -> Load:
    """`before` is what lay there when loading began. A path that is no model's has no format."""
    files, doubt = source.files(), None
    has_changed = not before.items() <= files.items()
    is_local = load_format in (None, *_PLAIN_FORMATS, *_OTHER_LOCAL_FORMATS)
    if load_format == "dummy" or not is_local:
        files = {name: file for name, file in files.items() if not file.has_weights}
    elif load_format in _PLAIN_FORMATS and any(map(_TOP_SAFETENSORS.fullmatch, files)):
        # Only a whole download has these, and the loader prefers the safetensors.
        files = {name: file for name, file in files.items() if not name.startswith("pytorch_model")}
    has_enough = any(file.has_weights for file in files.values()) if load_format else bool(files)
    if not is_local:
        doubt = f"--load-format {load_format} does not read them from the model's files alone"
    elif has_changed:
        doubt = f"the files of {source.name} changed while they were loaded"
    elif not has_enough and load_format != "dummy":
        doubt = f"{source.name} has no weight files on this machine"
    return Load(source, "auto" if load_format in _PLAIN_FORMATS else str(load_format), files, doubt)


class Launch:
    """Build it at start-up: updates change some of these settings."""

    def __init__(self) -> None:
        self.settings = settings = get_context().resolved_server_args_dict()
        names = [f.name for f in msgspec.structs.fields(ModelFlags) if f.name in settings]
        counted = [name for name in names if not name.startswith(_SAME_KV + _PATHS)]
        defaults = {field.name: field.default for field in msgspec.structs.fields(ServerArgs)}
        # Only what was changed, so that a flag which SGLang adds does not rename every object.
        self.flags = {
            name: _plain(settings[name])
            for name in (*counted, *_OTHER_KV)
            if settings.get(name) != defaults.get(name)
        }
        variables = (getattr(envs, name) for name in dir(envs) if _BYTE_ORDER.fullmatch(name))
        self.flags |= {each.name: each.get() for each in variables if each.get() != each.default}
        before = _before_loading()
        self.loads, self.adapters = (
            {role: loaded(*what, before.get(what[0], {})) for role, what in each.items()}
            for each in (_sources(settings), _adapters())
        )
        self.doubt = self._doubt()
        self.digests: dict[File, str] = {}
        """Those found last. They hold though the files have since been replaced."""

    def _doubt(self) -> str | None:
        settings, model = self.settings, self.loads["model"]
        options = settings["model_loader_extra_config"]
        options = json.loads(options) if isinstance(options, str) else options or {}
        if unknown := sorted(options.keys() - _LOADERS_SPEED):
            return f"--model-loader-extra-config has {unknown[0]}, which may choose other files"
        if settings["weight_cache_mode"] != "off":
            return "--weight-cache-mode takes them from another process"
        if model.format == "sharded_state" and settings["nnodes"] > 1:
            return "under --load-format sharded_state, a node may have only its own files"
        if settings["trust_remote_code"] and _has_code_elsewhere(model):
            return "the model's config names code in another repository"
        return None


def note_files_before_loading() -> None:
    """A file that is replaced while the server loads it must not pass for what was loaded."""
    sources = _sources(get_context().resolved_server_args_dict()) | _adapters()
    _before_loading().update((source, source.files()) for source, _ in sources.values())


def _before_loading() -> dict[Source, dict[str, File]]:
    return get_context().get_buffer(__name__, dict)


def _sources(settings: dict[str, object]) -> dict[str, tuple[Source, str | None]]:
    """With their load formats."""

    def given(name: str) -> str | None:
        return str(value) if (value := settings.get(name)) else None

    load_format, downloads = given("load_format"), given("download_dir")
    model = Source(str(settings["model_path"]), given("revision"), downloads)
    sources: dict[str, tuple[Source, str | None]] = {"model": (model, load_format)}
    if path := given("speculative_draft_model_path"):
        draft = Source(path, given("speculative_draft_model_revision"), downloads)
        sources["draft"] = draft, given("speculative_draft_load_format") or load_format
    return sources | {name: (Source(path), None) for name in _PATHS if (path := given(name))}


def _adapters() -> dict[str, tuple[Source, str | None]]:
    """The id of an adapter in the launch line stands for its path, whatever lies there."""
    return {ref.lora_id: (Source(ref.lora_path), "auto") for ref in get_lora().lora_paths or ()}


def _plain(value: object) -> object:
    """The same in every process."""
    return sorted(value) if isinstance(value, set) else json.loads(json.dumps(value, default=str))


def _has_code_elsewhere(model: Load) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return "--" in json.dumps(
            json.loads(model.files["config.json"].path.read_bytes())["auto_map"]
        )
    return False
