"""All that must be equal for one server's objects to be right on another. It is part of the stored
format: with anything added or renamed, what users have stored would no longer be found.
"""

import json
from collections.abc import Mapping
from hashlib import sha256

from sglang import __version__ as sglang_version
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.runtime_context import get_lora, get_model, get_spec

from unified_cache.adapter.pools import Pools
from unified_cache.adapter.storage.model_files import ModelFiles
from unified_cache.adapter.storage.pages import Pages
from unified_cache.adapter.storage.weights import Weights
from unified_cache.core.key import Namespace
from unified_cache.core.stored import Layout

_FLAGS = "dtype", "json_model_override_args", "kv_cache_dtype", "model_impl", "quantization"
_LORA_ID_LENGTH = 32


class Launch:
    """What the server has loaded. Build it at start-up: updates change some of these settings."""

    def __init__(self) -> None:
        flags, spec = get_model(), get_spec()
        self.flags = {name: getattr(flags, name) for name in _FLAGS}
        self.is_dummy = flags.load_format == "dummy"
        self.model = ModelFiles(flags.model_path, flags.revision, flags.download_dir)
        draft, revision = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
        self.draft = ModelFiles(draft, revision, flags.download_dir) if draft else None
        # The id of an adapter in the launch line stands for its path, whatever lies there.
        self.adapters = {r.lora_id: ModelFiles(r.lora_path) for r in get_lora().lora_paths or ()}


class Model:
    """This reads files. `run` is a number that only this server's ranks have."""

    def __init__(
        self, launch: Launch, run: int, pools: Pools, config: HiCacheStorageConfig
    ) -> None:
        scales = get_model().quantization_param_path
        self.run = run
        self.description = {
            "files": launch.model.digest(launch.is_dummy),
            "is_dummy": launch.is_dummy,
            "flags": launch.flags,
            "kv_dtype": str(getattr(pools.allocator.get_kvcache(), "dtype", None)),
            "kv_scales": scales and _file_digest(scales),
            "speculation": get_spec().speculative_algorithm,
            "draft": launch.draft and launch.draft.digest(launch.is_dummy),
            "bigram": pools.bigram,
            "ranks": [config.tp_size, config.attn_cp_size],
            "sglang": sglang_version.split(".")[:2],
        }
        self.adapters = {name: files.digest() for name, files in launch.adapters.items()}


class Fingerprints:
    def __init__(self, model: Model, layout: Layout, pages: Pages) -> None:
        shape = [layout.page, layout.windows, layout.has_state, layout.shares_blocks]
        self._base = _digest({**model.description, "shape": shape, "pools": pages.describe()})
        self._model = model

    def of(self, weights: Weights, namespace: Namespace) -> str:
        """SGLang puts an adapter's id at the end of the extra key."""
        adapter = self._model.adapters.get(str(namespace[0])[-_LORA_ID_LENGTH:])
        name = [self._model.run, weights.update] if weights.update else weights.version
        return json.dumps([self._base, name, adapter])


def _digest(description: Mapping[str, object]) -> str:
    return sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return sha256(file.read()).hexdigest()
