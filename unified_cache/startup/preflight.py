"""Refuses a launch from the model's config alone, so before a server loads its weights."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Protocol

from sglang.srt.configs.model_config import (
    AttentionArch,
    ModelConfig,
    get_dsa_index_kpool,
    get_dsa_index_kpool_compress,
    is_deepseek_dsa,
)
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_memory, get_model, get_server_args, get_spec

from unified_cache.engine.model import Model, has_recurrent_layers, runs_on_transformers
from unified_cache.engine.retraction import reasons_against_retraction
from unified_cache.settings import StartupError
from unified_cache.startup.build import CacheClass
from unified_cache.startup.refusals import (
    reasons_in_the_launcher,
    reasons_to_refuse,
    reasons_without_a_cache,
)
from unified_cache.storage.identity.model_files import note_files_before_loading
from unified_cache.storage.options import refusal_of

_TARGET = "sglang.srt.managers.scheduler.Scheduler.init_model_worker"
_PACKED_LAYOUTS = "page_head", "page_unified"
"""Their kernels take each layer's rows to lie next to each other on the device."""


class _Scheduler(Protocol):
    model_config: ModelConfig


def reasons_from_config(cache_class: CacheClass, config: ModelConfig) -> list[str]:
    model, reasons = _describe(config), reasons_in_the_launcher()
    reasons += reasons_against_retraction(config)
    if has_recurrent_layers(config) and runs_on_transformers(config):
        reasons.append(
            f"SGLang would run {config.hf_config.architectures[0]} on Transformers' code, where it"
            " keeps no recurrent state between steps, so replies would be wrong with any cache."
            " Use a model that SGLang implements, and no --model-impl."
        )
    if get_memory().disable_radix_cache:
        return reasons + reasons_without_a_cache(model)
    reasons += reasons_to_refuse(model, cache_class.refusals(model))
    if get_memory().enable_hierarchical_cache:
        reasons += _against_the_host_pools(config)
    return reasons


@cache
def install(cache_class: CacheClass) -> None:
    def refuse(scheduler: _Scheduler) -> None:
        reasons = []
        with suppress(Exception):  # the factory asks again, of the pools themselves
            reasons = reasons_from_config(cache_class, scheduler.model_config)
        if reasons:
            raise StartupError(" ".join(reasons))
        if get_memory().enable_hierarchical_cache:  # a store may be attached later
            note_files_before_loading()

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


def _against_the_host_pools(model: ModelConfig) -> Iterator[str]:
    memory = get_memory()
    layout, store = memory.hicache_mem_layout, memory.hicache_storage_backend
    is_latent = model.attention_arch == AttentionArch.MLA
    if memory.enable_unified_memory and not is_latent and layout in _PACKED_LAYOUTS:
        yield (
            f"--hicache-mem-layout {layout} cannot be used with --enable-unified-memory: SGLang"
            " cannot copy shared memory's rows to that layout. Use page_first."
        )
    if store is None:
        return
    cause = None if _copies_whole_pages(model, store) else _why_not_bytes(model)
    if not cause and (path := get_spec().speculative_draft_model_path) not in (
        None,
        model.model_path,
    ):
        revision = get_spec().speculative_draft_model_revision
        draft = ModelConfig.from_server_args(
            get_server_args(), model_path=path, model_revision=revision, is_draft_model=True
        )
        if _has_uneven_rows(draft):
            cause = "the draft's keys and values differ in width"
    if cause:
        yield refusal_of(store, f"SGLang cannot give its host pages as bytes, since {cause}")


def _why_not_bytes(model: ModelConfig) -> str | None:
    """Such KV has host pools of its own class. `storage.pages.check_pools` asks the real ones."""
    if _has_uneven_rows(model):
        return "this model's keys and values differ in width"
    if get_model().kv_cache_dtype == "mxfp8" and model.attention_arch != AttentionArch.MLA:
        return "--kv-cache-dtype mxfp8 keeps their scales apart"
    return None


def _has_uneven_rows(model: ModelConfig) -> bool:
    return bool(model.has_asymmetric_kv and model.attention_arch != AttentionArch.MLA)


def _copies_whole_pages(model: ModelConfig, store: str) -> bool:
    """Behind shared FULL and SWA pools, SGLang can keep pages as they are, whatever they hold."""
    is_pair = model.is_hybrid_swa and not uses_ssm_state(model)
    is_shared = is_pair and get_memory().enable_unified_memory
    return bool(is_shared and HybridCacheController.supports_page_envelope_host(store))
