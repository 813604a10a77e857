"""Switches SGLang's shared memory on, where the launch line loses nothing by it.

Every fixed split of the memory loses on some traffic. So the launching process resolves the line
twice more, with `--enable-unified-memory` and without. If SGLang accepts the flag and settles
everything else alike, the flag is added. For example, with it a Kimi model on a B200 would get a
slower decode kernel, so that line keeps separate pools.

SGLang finds some obstacles only after it has loaded the weights. Those are ruled out from the
model's config. This module imports none of the scheduler's code.
"""

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.platforms import current_platform

from unified_cache.engine import patching
from unified_cache.engine.flags import flag_of, names_every_field
from unified_cache.engine.objects import SglangObject
from unified_cache.names import BACKEND
from unified_cache.settings import Variables, read_variables

SHARED_FLAG = "--enable-unified-memory"
SHARING_VARIABLE = "UNIFIED_CACHE_SHARED_MEMORY"
SIZING_VARIABLE = "UNIFIED_CACHE_SIZE_POOLS"
SIZES = [
    "max_total_tokens",
    "swa_full_tokens_ratio",
    "swa_prefix_tails",
    "max_mamba_cache_size",
    "mamba_full_memory_ratio",
]
"""The fields by which an operator sizes a pool."""

_SWITCHED_ON = {"enable_unified_memory": True, "enable_page_major_kv_layout": True}
_NOT_WITH = {
    "enable_hierarchical_cache": "a host tier copies from it with kernels that no test has run",
    "cuda_graph_persistence": "SGLang would drop --cuda-graph-persistence",
    "enable_linear_replayssm": "SGLang may drop --enable-linear-replayssm",
    "enable_linear_replayssm_spec": "SGLang may drop --enable-linear-replayssm-spec",
    "paged_experts_enable_disk": "SGLang refuses it with --paged-experts-enable-disk",
}
_LARGEST_TRTLLM_PAGE = 128
# SGLang checks only after loading whether a draft fits, and whether its kernels can verify there.
_TYPES_WITH_FITTING_MTP = "qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"
# SGLang copies these attributes of a `ServerArgs` to its other processes.
_ATTRIBUTE = "_unified_cache_sharing"


class Sharing(NamedTuple):
    is_ours: bool = False
    """Whether the cache has switched shared memory on."""
    obstacle: str = ""
    """Why not. It is empty if the operator has, or if there is nothing to share."""
    may_be_typed: bool = False
    """Whether the only obstacles are typed sizes and doubts, which a dry run can settle."""

    def __str__(self) -> str:
        if self.is_ours:
            return (
                f"The cache added {SHARED_FLAG}, since any fixed split loses on some traffic."
                f" {SHARING_VARIABLE}=0 undoes that."
            )
        return self.obstacle and f"The pools do not share one memory, since {self.obstacle}."


def sharing_of(server_args: SglangObject) -> Sharing:
    return Sharing(*getattr(server_args, _ATTRIBUTE, ()))


def decide(server_args: SglangObject) -> None:
    """Call it on resolved flags that are yet to be published. Raises `StartupError`."""
    flags, variables = resolving_view(server_args), read_variables()
    if hasattr(server_args, _ATTRIBUTE) or flags.enable_unified_memory or flags.disable_radix_cache:
        return
    try:
        model = model_config_of(server_args)
        if not _has_several_pools(model):
            return
        losses = [*_losses(flags), *_misfits(model)]
        others = [*_choices(server_args, variables), *_doubts(model, flags)]
        losses = losses or _changes(server_args)
    except Exception as error:  # SGLang's checks refuse with an error of any kind
        said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        losses, others = [f'SGLang says "{said}"'], []
    obstacle, *_ = *losses, *others, ""
    if not obstacle:
        declare_resolution(server_args, BACKEND, **_SWITCHED_ON)
    setattr(server_args, _ATTRIBUTE, (not obstacle, obstacle, bool(others and not losses)))


def _has_several_pools(model: ModelConfig) -> bool:
    if model.is_hybrid_swa:
        return model.full_attention_layer_ids != []
    recurrent = mambaish_config(model)
    return recurrent is not None and bool(recurrent.full_attention_layer_ids)


def _choices(server_args: SglangObject, variables: Variables) -> Iterator[str]:
    """How the operator has asked for separate pools."""
    if not variables.shared_memory:
        yield f"{SHARING_VARIABLE} is 0"
    if not variables.size_pools:
        yield f"{SIZING_VARIABLE} is 0"
    yield from (f"{flag_of(s)} is given" for s in SIZES if getattr(server_args, s) is not None)
    command = server_args.launch_command or ""
    if re.search(r"[( ]enable_unified_memory=False", command) and not names_every_field(command):
        yield "enable_unified_memory=False is given"


def _losses(flags: SglangObject) -> Iterator[str]:
    """What the line would lose, though SGLang's checks let it pass."""
    yield from (reason for name, reason in _NOT_WITH.items() if getattr(flags, name, None))
    if flags.disaggregation_mode != "null":
        yield "prefill and decode servers must have the same layout"
    backends = (
        flags.attention_backend,
        flags.prefill_attention_backend,
        flags.decode_attention_backend,
    )
    if "trtllm_mha" in backends and flags.page_size > _LARGEST_TRTLLM_PAGE:
        yield "trtllm_mha cannot read such large pages from it"
    if flags.pp_size > 1:
        yield "SGLang supports it on pipeline stages only in part"
    if flags.enable_priority_scheduling and not flags.disable_priority_preemption:
        yield "SGLang would stop preempting for priorities"


def _misfits(model: ModelConfig) -> Iterator[str]:
    """Why SGLang would fail to build the pools."""
    if current_platform.is_out_of_tree() and not hasattr(current_platform, "has_shared_memory"):
        yield "SGLang does not build it on a platform from a plugin"
    if model.is_local_attention_model:
        yield "SGLang's attention in chunks cannot read from it"
    is_latent = model.attention_arch == AttentionArch.MLA
    if model.is_hybrid_swa and (is_latent or model.swa_attention_layer_ids is None):
        yield "SGLang cannot lay out this model's KV in it"


def _doubts(model: ModelConfig, flags: SglangObject) -> Iterator[str]:
    """Why SGLang might."""
    if model.is_hybrid_swa:
        layers = model.full_attention_layer_ids, model.swa_attention_layer_ids
        if sum(len(each or ()) for each in layers) != model.num_hidden_layers:
            yield "some layers of this model have no KV of their own"
    if hasattr(model.hf_text_config, "index_topk"):
        yield "not every kind of sparse attention fits in it"
    if flags.speculative_algorithm:
        is_own = flags.speculative_draft_model_path in (None, flags.model_path)
        is_known = model.hf_config.model_type in _TYPES_WITH_FITTING_MTP
        differs = (
            flags.speculative_draft_kv_cache_dtype or flags.speculative_draft_attention_backend
        )
        if differs or not (is_own and is_known) or torch.version.hip or flags.device == "xpu":
            yield "the draft's KV may not fit in it"


def _changes(server_args: SglangObject) -> list[str]:
    """What else the flag would change. Raises SGLang's error if it is refused."""
    without, shared = (_resolved(server_args, is_shared) for is_shared in (False, True))
    changed = (name for name in without | shared if without.get(name) != shared.get(name))
    return [f"SGLang would also change {name}" for name in changed]


def _resolved(server_args: SglangObject, is_shared: bool) -> dict[str, object]:
    """The other flags and the variables, as SGLang would settle them."""
    given = deepcopy(server_args._raw_input)
    given |= {"enable_unified_memory": is_shared, "random_seed": 0}
    with patching.environment({}), patching.quietly("transformers"):
        trial = type(server_args)(**given)
        trial.resolve_once()
        trial.check_server_args()
        return {**trial.resolved_dict(), **os.environ, **_SWITCHED_ON}
