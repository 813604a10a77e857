"""Refuses a launch from the model's config alone, so before a server loads its weights."""

from contextlib import suppress
from functools import cache
from typing import Protocol

from sglang.srt.configs.model_config import (
    ModelConfig,
    get_dsa_index_kpool,
    get_dsa_index_kpool_compress,
    is_deepseek_dsa,
)
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_memory

from unified_cache.adapter import StartupError
from unified_cache.adapter.factory import CacheClass
from unified_cache.adapter.refusals import Model, reasons_to_refuse, reasons_without_a_cache

_TARGET = "sglang.srt.managers.scheduler.Scheduler.init_model_worker"


class _Scheduler(Protocol):
    model_config: ModelConfig


def reasons_from_config(cache_class: CacheClass, config: ModelConfig) -> list[str]:
    model = _describe(config)
    if get_memory().disable_radix_cache:
        return reasons_without_a_cache(model)
    return reasons_to_refuse(model, cache_class.refusals(model))


@cache
def install(cache_class: CacheClass) -> None:
    def refuse(scheduler: _Scheduler) -> None:
        reasons = []
        with suppress(Exception):  # the factory asks again, of the pools themselves
            reasons = reasons_from_config(cache_class, scheduler.model_config)
        if reasons:
            raise StartupError(" ".join(reasons))

    HookRegistry.register(_TARGET, refuse, HookType.BEFORE)
    HookRegistry.apply_hooks()


def _describe(model: ModelConfig) -> Model:
    config, ratios = model.hf_config, tuple(getattr(model, "compress_ratios", None) or ())
    groups_keys = get_dsa_index_kpool(config) > 1 and get_dsa_index_kpool_compress(config)
    return Model(
        has_state=uses_ssm_state(model),
        all_window=model.is_hybrid_swa and model.full_attention_layer_ids == [],
        keeps_keys_by_row=parse_qsa_profile(config) is not None
        or (is_deepseek_dsa(config) and groups_keys),
        has_c128_table=bool(ratios) and get_device().device == "npu",
        compress_ratios=ratios,
    )
