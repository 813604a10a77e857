"""What a model's config says about its cache, and whose code SGLang runs it with.

None of SGLang's models is imported: its registry imports them all, which is slow, and leaves out
any that this machine cannot import.
"""

import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from importlib.resources import files
from typing import Self

import transformers
from sglang.srt.configs.model_config import (
    ModelConfig,
    ModelImpl,
    get_dsa_index_kpool,
    get_dsa_index_kpool_compress,
    is_deepseek_dsa,
)
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.runtime_context import get_device


@dataclass(frozen=True)
class Model:
    """What the refusals ask about a model. The server and `unified-cache check` both use this."""

    config: ModelConfig
    has_state: bool
    all_window: bool
    """Whether no layer has full attention."""

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """Before SGLang has built the pools, and said itself which kinds there are."""
        all_window = config.is_hybrid_swa and config.full_attention_layer_ids == []
        return cls(config, uses_ssm_state(config), all_window)

    @property
    def keeps_keys_by_row(self) -> bool:
        """An indexer that compresses keys in groups keeps the open group by request, not slot."""
        config = self.config.hf_config
        in_groups = get_dsa_index_kpool(config) > 1 and get_dsa_index_kpool_compress(config)
        return parse_qsa_profile(config) is not None or (is_deepseek_dsa(config) and in_groups)

    @property
    def compress_ratios(self) -> tuple[int, ...]:
        """Of DeepSeek V4's layers. Other models have none."""
        return tuple(getattr(self.config, "compress_ratios", None) or ())

    @property
    def has_c128_table(self) -> bool:
        return bool(self.compress_ratios) and get_device().device == "npu"


_ADD_NO_MODELS = {"unified_cache", "smg_grpc_servicer"}
"""The packages of our plugin, and of those that are installed with SGLang."""
_ENTRY_CLASSES = re.compile(r"^EntryClass = (\[[^\]]*\]|\w+)", re.MULTILINE)
_RECURRENT = {"conv", "hybrid", "linear_attention", "mamba", "recurrent"}


@cache
def native_architectures() -> frozenset[str]:
    sources = (path for path in files("sglang.srt.models").iterdir() if path.name.endswith(".py"))
    entries = (each for path in sources for each in _ENTRY_CLASSES.findall(path.read_text("utf-8")))
    return frozenset(re.findall(r"\w+", " ".join(entries)))


def is_native(config: ModelConfig) -> bool:
    if config.model_impl == ModelImpl.MINDSPORE:  # one class of SGLang's runs all of those
        return True
    return not native_architectures().isdisjoint(config.hf_config.architectures)


def may_come_from_elsewhere() -> bool:
    """Whether a package or another plugin can add models to SGLang's."""
    plugins = {each.module.partition(".")[0] for each in entry_points(group="sglang.srt.plugins")}
    return bool(plugins - _ADD_NO_MODELS or envs.SGLANG_EXTERNAL_MODEL_PACKAGE.get())


def runs_on_transformers(config: ModelConfig) -> bool:
    """SGLang then takes Transformers' code for the model, and replaces only its attention."""
    if config.model_impl == ModelImpl.TRANSFORMERS:
        return True
    if is_native(config) or may_come_from_elsewhere():
        return False
    comes_with_code = "AutoModel" in (getattr(config.hf_config, "auto_map", None) or ())
    return comes_with_code or hasattr(transformers, config.hf_config.architectures[0])


def layer_types(config: ModelConfig) -> list[str]:
    """As the config names them, if it does."""
    text = config.hf_text_config
    return list(
        getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    )


def has_recurrent_layers(config: ModelConfig) -> bool:
    return uses_ssm_state(config) or not _RECURRENT.isdisjoint(layer_types(config))
