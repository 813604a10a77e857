"""What SGLang does with a line as it loads the plugin, the model and the cache.

`launched` runs none of those steps, so their outcome is worked out here from the config.
"""

from collections.abc import Iterator

import transformers
from sglang.srt.configs.model_config import ModelConfig, ModelImpl
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv_cache_builder import validate_decode_radix_cache
from sglang.srt.runtime_context import get_disagg, get_memory, get_schedule

from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.engine.model import (
    is_native,
    layer_types,
    may_come_from_elsewhere,
    runs_on_transformers,
)
from unified_cache.engine.objects import SglangObject
from unified_cache.launch import arguments

_PLUGIN = "unified_cache"
"""The name of our entry point."""


def reasons(model: ModelConfig) -> Iterator[str]:
    """Why a server would stop. It finds most of these only once it has loaded the weights."""
    allowed = envs.SGLANG_PLUGINS.get()
    if allowed and _PLUGIN not in map(str.strip, allowed.split(",")):
        yield f"SGLANG_PLUGINS keeps SGLang from loading this cache. Add {_PLUGIN} to it."
    name = model.hf_config.architectures[0]
    if _is_unknown(model) and not may_come_from_elsewhere():
        yield (
            f"Neither SGLang nor Transformers implements {name}, and the config's auto_map names no"
            " AutoModel."
        )
    elif _cannot_fall_back(model):
        yield f"SGLang does not implement {name}, and cannot run Transformers' code for it."
    if get_schedule().schedule_policy == "priority":
        yield (
            "SGLang lists --schedule-policy priority, but does not implement it. Use"
            " --enable-priority-scheduling."
        )
    yield from _against_the_tree(model)


def notes(model: ModelConfig) -> Iterator[str]:
    name = model.hf_config.architectures[0]
    if runs_on_transformers(model) and not _cannot_fall_back(model):
        yield f"SGLang will run {name} on Transformers' code. That is untested here."
        if model.is_multimodal:
            yield "There it gives a multimodal model no prefix cache, so nothing will hit."
    elif _is_unknown(model) and may_come_from_elsewhere():
        yield (
            f"SGLang has no {name} of its own. Unless another plugin or package adds it, SGLang"
            " will try Transformers' code."
        )
    if not model.is_hybrid_swa and (sliding := layer_types(model).count("sliding_attention")):
        yield (
            f"SGLang gives the {sliding} sliding-window layers no pool of their own. They keep the"
            " KV of every token, and so count as full attention."
        )


def _is_unknown(model: ModelConfig) -> bool:
    is_exact = isinstance(model.hf_config, ExactConfig)  # CPU mode adds it to SGLang's
    return not (is_exact or is_native(model) or runs_on_transformers(model))


def _cannot_fall_back(model: ModelConfig) -> bool:
    """SGLang tries anyway if it is told to. Code that comes with the model is not looked at."""
    if model.model_impl == ModelImpl.TRANSFORMERS or not runs_on_transformers(model):
        return False
    known: SglangObject = getattr(transformers, model.hf_config.architectures[0], None)
    return hasattr(known, "is_backend_compatible") and not known.is_backend_compatible()


def _against_the_tree(model: ModelConfig) -> list[str]:
    memory, disagg, found = get_memory(), get_disagg(), list[str]()
    has_host = memory.enable_hierarchical_cache
    if model.is_hybrid_swa and model.swa_attention_layer_ids is None:  # its KV is compressed
        if has_host and memory.hicache_size > 0:
            found.append("SGLang takes no --hicache-size for compressed KV. Use --hicache-ratio.")
    elif disagg.disaggregation_mode == "decode" and disagg.disaggregation_decode_enable_radix_cache:
        with arguments.collecting(found):
            validate_decode_radix_cache(
                model_config=model,
                token_to_kv_pool=None,
                is_hybrid_swa=model.is_hybrid_swa,
                enable_hierarchical_cache=has_host,
            )
    return found
