"""Reads SGLang's flags with SGLang's own parser, and sizes the pools with its own code.

Of the model, only the config is read.
"""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import NamedTuple

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    resolve_spec_aux_hidden_state_config,
)
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.runtime_context import (
    create_context,
    get_parallel,
    get_schedule,
    get_spec,
    use_context,
)
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from unified_cache.adapter.sizing.budget import quietly
from unified_cache.core.sizing import Sizes
from unified_cache.cpu import memory as fixed_memory
from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.plan import gpu
from unified_cache.plan.model_files import check_model
from unified_cache.releases import backend, module
from unified_cache.releases.objects import SglangObject
from unified_cache.replay import stand_ins
from unified_cache.replay.release import POOLS


class LaunchError(ValueError):
    """The launch line cannot be played. The message names the cause."""


class ServerPools(NamedTuple):
    sizes: Sizes
    rows: int
    """The most requests that the server runs at once."""


@contextmanager
def launched(flags: Sequence[str], cache: str | None) -> Iterator[KVCacheConfigurator]:
    """Within this, SGLang's settings are those of a server with that cache, or with stock's."""
    backend.register()
    with stand_ins.environment({}), gpu.h100(), quietly():
        server_args = _parse(["--device", "cuda", *flags], cache)
        try:
            ExactConfig.on_shared_memory = server_args.enable_unified_memory
            check_model(server_args.model_path)
            with use_context(create_context(server_args, role="scheduler")):
                yield _configurator(server_args)
        except LaunchError:
            raise
        except Exception as error:  # SGLang refuses a flag or a config with an error of any kind
            if "trust_remote_code" in str(error) and not server_args.trust_remote_code:
                raise LaunchError(
                    "reading this model's config would run code that comes with it. If you trust"
                    " it, add --trust-remote-code."
                ) from None
            cause = str(error).strip() or type(error).__name__
            raise LaunchError(f"this launch line would not start: {cause}") from error
        finally:
            ExactConfig.on_shared_memory = False


def size_pools(configurator: KVCacheConfigurator, memory: int) -> ServerPools:
    """As a server does that has so many bytes for them on each GPU."""
    module("sizing").install()
    with (
        stand_ins.replaced(fixed_memory.replacements(memory)),
        get_parallel().override(world_group=SimpleNamespace(cpu_group=None)),
    ):
        config = configurator.config_from_budget(configurator._profile_available_bytes(0))
    rows = configurator.resolve_max_num_reqs(config.max_total_num_tokens)
    sizes = Sizes(config.max_total_num_tokens, config.swa_max_total_num_tokens or 0)
    if configurator.mambaish_config is not None:
        sizes = sizes._replace(states=POOLS.state_slots(configurator))
    return ServerPools(sizes, rows)


def _parse(flags: list[str], cache: str | None) -> SglangObject:
    root, complaint = logging.getLogger(), io.StringIO()
    level, handlers = root.level, root.handlers[:]
    root.handlers = []  # or SGLang closes them as it sets up logging for a server
    try:
        with redirect_stderr(complaint):
            server_args = prepare_server_args(flags)
    except SystemExit:
        cause = complaint.getvalue().rpartition(": error: ")[2].strip()
        raise LaunchError(f"SGLang does not take these flags: {cause}") from None
    except Exception as error:  # such as from a file of flags
        raise LaunchError(f"SGLang does not take these flags: {error}") from None
    finally:
        root.handlers = handlers
        root.setLevel(level)
    server_args.radix_cache_backend = cache
    return server_args


def _configurator(server_args: SglangObject) -> KVCacheConfigurator:
    """As a model runner builds it, less the weights and the device."""
    if get_parallel().pp_size > 1:
        raise LaunchError("each pipeline stage has pools of its own. Remove --pp-size.")
    model = model_config_of(server_args)
    if model.num_attention_heads % (ranks := get_parallel().attn_tp_size):
        raise LaunchError(
            f"{ranks} ranks cannot share {model.num_attention_heads} attention heads."
            " Change --tp-size."
        )
    speculation = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    if not speculation.is_none():
        POOLS.choose_kernels(model)
    # A checkpoint may declare FP8 KV.
    quantization = model.quantization and get_quant_config(model, LoadConfig(), {})
    runner = SimpleNamespace(
        model=SimpleNamespace(quant_config=quantization),
        model_config=model,
        dtype=model.dtype,
        spec_algorithm=speculation,
        draft_attention_backend=None,
    )
    ModelRunner.configure_kv_cache_dtype(runner)
    given = {
        "device": "cpu",
        "attn_dp_size": get_parallel().attn_dp_size,
        "pp_size": 1,
        "page_size": get_schedule().page_size,
        "model_config": model,
        "server_args": server_args,
        "model_dtype": model.dtype,
        "kv_cache_dtype": runner.kv_cache_dtype,
        "kv_cache_dtype_str": runner.kv_cache_dtype_str,
        "spec_algorithm": speculation,
        "spec_aux_config": resolve_spec_aux_hidden_state_config(
            server_args=server_args,
            model_config=model,
            spec_algorithm=speculation,
            is_draft_worker=False,
        ),
        "is_hybrid_swa": model.is_hybrid_swa,
        "sliding_window_size": model.sliding_window_size or model.attention_chunk_size,
        "use_mla_backend": model.attention_arch == AttentionArch.MLA,
        "layer_info": resolve_layer_indices(model=None, model_config=model, is_draft_worker=False),
    }
    required = (each for each in fields(KVCacheConfigurator) if each.default is MISSING)
    return KVCacheConfigurator(**{each.name: None for each in required if each.init} | given)
