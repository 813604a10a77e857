"""What a launch line and its model settle, whatever the memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import transformers
from sglang.srt.configs.model_config import ModelConfig, ModelImpl
from sglang.srt.environ import envs
from sglang.srt.mem_cache.kv_cache_builder import validate_decode_radix_cache
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_disagg, get_exec, get_memory, get_parallel, get_schedule

from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.engine.flags import policy_name
from unified_cache.engine.model import (
    is_native,
    layer_types,
    may_come_from_elsewhere,
    runs_on_transformers,
)
from unified_cache.engine.objects import SglangObject
from unified_cache.launch.dry_run import collecting, launched, parse
from unified_cache.launch.features import Feature, features_in_use
from unified_cache.launch.line import LaunchError
from unified_cache.launch.pool_sizes import reasons_at_any_size
from unified_cache.names import BACKEND
from unified_cache.replay.settings import PURE_SWA, shape_of
from unified_cache.sizing.budget import has_plain_pools, needs_of, slot_bytes_of
from unified_cache.sizing.rule import Needs, Sizes
from unified_cache.sizing.sharing import SHARED_FLAG, Sharing, sharing_of
from unified_cache.startup.refusals import idle_switches

_PLUGIN = "unified_cache"
"""The name of our entry point."""


class Layers(NamedTuple):
    """How many the model has of each kind. Compressed KV counts as full, and has a window too."""

    full: int
    window: int
    state: int


@dataclass(frozen=True, kw_only=True)
class Facts:
    given: SglangObject
    """The line's `ServerArgs`, with no default settled."""
    architecture: str
    layers: Layers
    needs: Needs
    """As the server's sizing sees them. A slot costs what it does on the dearest stage."""
    kv_dtype: str
    page: int
    chunk: int | None
    strategy: str
    policy: str | None
    """None if there is no prefix cache."""
    attention_replicas: int
    """SGLang divides the chunk, the states and the running requests between these."""
    replicas: int
    """Each replica has a cache of its own."""
    most_running: int | None
    """In each replica, if the line or SGLang's defaults for it set a limit."""
    is_shared: bool
    sharing: Sharing
    may_share: bool
    """Whether the line would lose nothing if the operator added --enable-unified-memory."""
    features: list[Feature]
    warnings: list[str]
    late_reasons: list[str]
    """Why SGLang itself would stop, further on in its start-up than `launched` goes."""

    @property
    def shape(self) -> str:
        return shape_of(self.needs.slot_bytes)

    @property
    def has_one_pool(self) -> bool:
        return _has_one_pool(self.needs.slot_bytes)


def _has_one_pool(slot_bytes: Sizes) -> bool:
    return shape_of(slot_bytes) in ("full", PURE_SWA)


def read_facts(flags: Sequence[str], reasons: list[str] | None = None) -> Facts:
    """For a server with this cache. `reasons` and the errors are as for `launched`."""
    facts = _of_first_stage(flags, reasons)
    slot_bytes = facts.needs.slot_bytes
    for stage in range(1, 1 if reasons else facts.given.pp_size):
        with launched(flags, BACKEND, stage) as configurator:
            slot_bytes = Sizes(*map(max, slot_bytes, slot_bytes_of(configurator)))
    shared = [*flags, SHARED_FLAG]
    may_share = facts.may_share and not reasons and not reasons_at_any_size(shared, BACKEND)
    return replace(facts, needs=replace(facts.needs, slot_bytes=slot_bytes), may_share=may_share)


def _of_first_stage(flags: Sequence[str], reasons: list[str] | None) -> Facts:
    given = parse(flags)
    with launched(flags, BACKEND, 0, reasons) as configurator:
        _check_config(configurator)
        needs = needs_of(configurator)
        slot_bytes = needs.slot_bytes
        if not (slot_bytes.tokens or slot_bytes.window_tokens or configurator.pp_size > 1):
            raise LaunchError("the model has no layer with attention.")
        memory, parallel = get_memory(), get_parallel()
        chunk, caches = get_schedule().chunked_prefill_size, not memory.disable_radix_cache
        limit = get_schedule().max_running_requests
        return Facts(
            given=given,
            architecture=configurator.model_config.hf_config.architectures[0],
            layers=_layers(configurator),
            needs=needs,
            kv_dtype=str(configurator.kv_cache_dtype).removeprefix("torch."),
            page=get_schedule().page_size,
            chunk=chunk if chunk and chunk > 0 else None,
            strategy=get_exec().mamba.mamba_radix_cache_strategy,
            policy=policy_name(memory.radix_eviction_policy) if caches else None,
            attention_replicas=parallel.attn_dp_size,
            replicas=parallel.dp_size * parallel.attn_dp_size,
            most_running=limit and limit // parallel.attn_dp_size,
            is_shared=memory.enable_unified_memory,
            sharing=(sharing := sharing_of(configurator.server_args)),
            may_share=sharing.may_be_typed,
            features=features_in_use(configurator, slot_bytes),
            warnings=[*_warnings(configurator.model_config), *idle_switches()],
            late_reasons=list(_late_reasons(configurator.model_config)),
        )


def _check_config(configurator: KVCacheConfigurator) -> None:
    """Refuse sizes below 1, from which SGLang would compute nonsense without complaint."""
    model = configurator.model_config
    sizes = {"KV heads": model.get_total_num_kv_heads(), "tokens of context": model.context_len}
    sizes["numbers per head"] = model.head_dim
    if configurator.is_hybrid_swa:
        sizes["tokens per window"] = configurator.sliding_window_size or 0
    for name, size in sizes.items():
        if size < 1:
            raise LaunchError(f"the model's config gives {size:,} {name}.")


def _layers(configurator: KVCacheConfigurator) -> Layers:
    model, recurrent = configurator.model_config, configurator.mambaish_config
    states = len(recurrent.mamba2_cache_params.layers) if recurrent else 0
    if not has_plain_pools(configurator):
        ratios = model.compress_ratios[: model.num_hidden_layers]
        return Layers(sum(map(bool, ratios)), len(ratios), states)
    if model.is_hybrid_swa:
        full, window = model.full_attention_layer_ids, model.swa_attention_layer_ids
        return Layers(len(full), len(window), states)
    full = len(recurrent.full_attention_layer_ids) if recurrent else model.num_hidden_layers
    return Layers(full, 0, states)


# A dry run does not load the plugin, the model or the cache. What a server would find in those
# steps is worked out here from the config.


def _late_reasons(model: ModelConfig) -> Iterator[str]:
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
    yield from _reasons_against_the_cache(model)


def _warnings(model: ModelConfig) -> Iterator[str]:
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
    is_exact = isinstance(model.hf_config, ExactConfig)  # CPU mode registers it
    return not (is_exact or is_native(model) or runs_on_transformers(model))


def _cannot_fall_back(model: ModelConfig) -> bool:
    """Whether SGLang would fall back on Transformers' code, and find that it cannot run it.

    With --model-impl transformers it tries anyway. Code that comes with a model is not examined.
    """
    if model.model_impl == ModelImpl.TRANSFORMERS or not runs_on_transformers(model):
        return False
    known: SglangObject = getattr(transformers, model.hf_config.architectures[0], None)
    return hasattr(known, "is_backend_compatible") and not known.is_backend_compatible()


def _reasons_against_the_cache(model: ModelConfig) -> list[str]:
    memory, disagg, found = get_memory(), get_disagg(), list[str]()
    has_host = memory.enable_hierarchical_cache
    if model.is_hybrid_swa and model.swa_attention_layer_ids is None:  # its KV is compressed
        if has_host and memory.hicache_size > 0:
            found.append("SGLang takes no --hicache-size for compressed KV. Use --hicache-ratio.")
    elif disagg.disaggregation_mode == "decode" and disagg.disaggregation_decode_enable_radix_cache:
        with collecting(found):
            validate_decode_radix_cache(
                model_config=model,
                token_to_kv_pool=None,
                is_hybrid_swa=model.is_hybrid_swa,
                enable_hierarchical_cache=has_host,
            )
    return found
