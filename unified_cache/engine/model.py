"""Whose code SGLang runs a model with, told without importing any of its models.

Its registry imports them all, which is slow, and leaves out any that this machine cannot import.
"""

import re
from functools import cache
from importlib.metadata import entry_points
from importlib.resources import files
from typing import NamedTuple

import transformers
from sglang.srt.configs.model_config import ModelConfig, ModelImpl
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state


class Model(NamedTuple):
    has_state: bool
    all_window: bool
    keeps_keys_by_row: bool
    """An indexer that compresses keys in groups keeps the open group by request, not by slot."""
    has_c128_table: bool
    compress_ratios: tuple[int, ...]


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
