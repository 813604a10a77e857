"""What a model's cache costs, as SGLang's own classes work it out. Only the config is read."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import collect_model_override_declarations
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor import pool_configurator
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    SpecAuxHiddenStateConfig,
)
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from unified_cache.plan.launch import Launch
from unified_cache.plan.model_files import ModelFileError, check_model
from unified_cache.plan.splits import Costs

logger = logging.getLogger(__name__)

_KV_DTYPES = {
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_RATIOS = {
    "swa_full_tokens_ratio": "default_swa_ratio",
    "mamba_full_memory_ratio": "default_mamba_ratio",
}


class _Unplannable(ValueError):
    pass


def read_costs(launch: Launch) -> Costs:
    """Raises ValueError if the config cannot be read, or the pools are of another kind."""
    try:
        check_model(launch.model)
        with (
            _state_dtype(launch.mamba_ssm_dtype),
            get_context().override_server_args(tp_size=launch.tp, device="cpu") as server_args,
        ):
            config = _read_config(launch)
            defaults = _own_defaults(launch, config)
            if defaults.get("disable_hybrid_swa_memory"):
                config = _read_config(launch, disable_hybrid_swa_memory=True)
            ratios = {name: defaults[flag] for flag, name in _RATIOS.items() if flag in defaults}
            return replace(_costs(_configurator(launch, config, server_args)), **ratios)
    except (_Unplannable, ModelFileError) as error:
        raise ValueError(f"cannot plan for {launch.model!r}: {error}") from None
    except Exception as error:  # a config can be wrong in any way, and so can what reads it
        if "trust_remote_code" in str(error) and not launch.trust_remote_code:
            raise ValueError(
                f"reading the config of {launch.model!r} would run code that comes with the model."
                " If you trust it, add --trust-remote-code."
            ) from None
        cause = f"{type(error).__name__}: {str(error).strip()}"
        raise ValueError(
            f"SGLang cannot size the pools of {launch.model!r} at --tp {launch.tp}. {cause}"
        ) from error


@contextmanager
def _state_dtype(dtype: str | None) -> Iterator[None]:
    """SGLang's own override of a variable stays in force after an exception."""
    name = "SGLANG_MAMBA_SSM_DTYPE"
    before = {name: os.environ[name]} if name in os.environ else {}
    os.environ.update({name: dtype} if dtype else {})
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update(before)


def _read_config(launch: Launch, **options: bool) -> Any:
    config = ModelConfig(
        launch.model, trust_remote_code=launch.trust_remote_code, dtype=launch.dtype, **options
    )
    if (heads := config.num_attention_heads) % launch.tp:
        raise _Unplannable(f"--tp {launch.tp} does not divide its {heads} attention heads.")
    return config


def _configurator(launch: Launch, config: Any, server_args: Any) -> Any:
    """As a model runner builds it, less the weights and the device."""
    unused = {field.name: None for field in fields(KVCacheConfigurator) if field.init}
    given = {
        "device": "cpu",
        "attn_dp_size": 1,
        "pp_size": 1,
        "page_size": 1,
        "model_config": config,
        "server_args": server_args,
        "model_dtype": config.dtype,
        "kv_cache_dtype": _KV_DTYPES.get(launch.kv_cache_dtype, config.dtype),
        "kv_cache_dtype_str": launch.kv_cache_dtype,
        "spec_algorithm": SpeculativeAlgorithm.NONE,
        "spec_aux_config": SpecAuxHiddenStateConfig(),
        "is_hybrid_swa": config.is_hybrid_swa,
        "use_mla_backend": config.attention_arch == AttentionArch.MLA,
        "layer_info": resolve_layer_indices(model=None, model_config=config, is_draft_worker=False),
    }
    return KVCacheConfigurator(**unused | given)


def _costs(configurator: Any) -> Costs:
    config, recurrent = configurator.model_config, configurator.mambaish_config
    if config.is_hybrid_swa and config.swa_attention_layer_ids is None:
        raise _Unplannable("its compressed KV pools are sized by other rules.")
    pools = pool_configurator.create_memory_pool_configurator(configurator)
    if type(pools) is pool_configurator.HybridSWAPoolConfigurator:
        full, swa = pools._full_cell_bytes(), pools._swa_cell_bytes()
    elif type(pools) is pool_configurator.DefaultPoolConfigurator:
        full, swa = pools._cell_size, 0
    else:
        raise _Unplannable("its KV pools are sized by other rules.")
    if not full:
        raise _Unplannable("it has no layer with full attention.")
    costs = Costs(
        full_token=int(full),
        swa_token=int(swa),
        state=int(recurrent.mamba2_cache_params.mamba_cache_per_req) if recurrent else 0,
        window=int(config.sliding_window_size or config.attention_chunk_size or 0) if swa else 0,
        context=config.context_len,
    )
    # SGLang multiplies whatever the config holds.
    sizes = {
        "KV heads": config.get_total_num_kv_heads(),
        "bytes per FULL token": costs.full_token,
        "tokens of context": costs.context,
    }
    if swa:
        sizes |= {"bytes per SWA token": costs.swa_token, "tokens per window": costs.window}
    if recurrent:
        sizes["bytes per state"] = costs.state
    for name, size in sizes.items():
        if size < 1:
            raise _Unplannable(f"its config gives {size:,} {name}.")
    return costs


def _own_defaults(launch: Launch, config: Any) -> dict[str, Any]:
    """SGLang gives some architectures a default split of their own, or only one KV pool."""
    server_args = ServerArgs(model_path=launch.model, trust_remote_code=launch.trust_remote_code)
    architecture = config.hf_config.architectures[0]
    try:
        declared = collect_model_override_declarations(architecture, server_args, config.hf_config)
    except Exception as error:  # the same hooks choose kernels, and may insist on a GPU
        logger.warning("Taking SGLang's general default split for %s: %r", architecture, error)
        return {}
    return {flag: value for _, values in declared for flag, value in values.items()}
