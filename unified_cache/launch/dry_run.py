"""Goes through a server's start-up as far as the sizing of its pools, with no weights or GPU."""

import argparse
import io
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import MISSING, fields, replace
from types import SimpleNamespace

from sglang.srt.arg_groups import pipeline
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.registry import get_radix_cache_factory
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    resolve_spec_aux_hidden_state_config,
)
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.runtime_context import (
    SpawnRanks,
    create_context,
    get_parallel,
    get_schedule,
    get_spec,
    override_platform,
    use_context,
)
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from unified_cache import plugin
from unified_cache.cpu.exact_config import ExactConfig
from unified_cache.engine import patching
from unified_cache.engine.objects import SglangObject
from unified_cache.engine.patching import quietly
from unified_cache.launch.line import LaunchError, Line, RefusedError, assumed_gpu
from unified_cache.launch.model_config import read_config
from unified_cache.names import BACKEND
from unified_cache.releases import cache_class
from unified_cache.replay.release import release
from unified_cache.sizing import sharing
from unified_cache.startup.refusals import reasons_from_config

_HOPPER, _BLACKWELL = 9, 10

# An error with this text is no refusal: SGLang wanted a process group, which a dry run lacks.
_NO_RANKS = "has not been written in this process"


@contextmanager
def launched(
    flags: Sequence[str], cache: str | None, stage: int = 0, reasons: list[str] | None = None
) -> Iterator[KVCacheConfigurator]:
    """Give SGLang the settings of a server with these flags, and yield what sizes its pools.

    `cache` is our name, or None for stock's. `stage` is the pipeline stage. Raises LaunchError, and
    RefusedError if a server would not start. Given a list of `reasons`, it adds the refusals to
    that, and raises only if it cannot go on.
    """
    found = [] if reasons is None else reasons
    with (
        patching.environment({}),
        _on_a_gpu(),
        quietly("transformers", "unified_cache"),
        ExitStack() as stack,
    ):
        server_args = parse(["--device", "cuda", *flags])
        if (name := server_args.radix_cache_backend) and not get_radix_cache_factory(name):
            found.append(f"--radix-cache-backend={name!r} is not registered. Write {BACKEND}.")
        server_args.radix_cache_backend = cache
        stack.callback(setattr, ExactConfig, "on_shared_memory", False)
        ExactConfig.on_shared_memory = server_args.enable_unified_memory
        trusted = server_args.trust_remote_code
        if isinstance(
            read_config(server_args.model_path, server_args.revision, trusted), ExactConfig
        ):
            _as_in_cpu_mode(server_args)
        if draft := server_args.speculative_draft_model_path:
            read_config(draft, server_args.speculative_draft_model_revision, trusted)
        try:
            configurator = _start(server_args, stage, stack, found)
            if configurator is None or (found and reasons is None):
                raise RefusedError(found)
            yield configurator
        except LaunchError:
            raise
        except Exception as error:  # a config can be wrong in any way, and so can what reads it
            if _is_refusal(error):
                raise RefusedError([_reason_of(error)]) from error
            if found:  # the error follows from a step that a refusal cut short
                raise RefusedError(found) from error
            cause = f"{type(error).__name__}: {str(error).strip()}"
            raise LaunchError(f"SGLang fails on this launch line and config. {cause}") from error


def _as_in_cpu_mode(server_args: SglangObject) -> None:
    """Take the defaults of `CpuServer`, since the exact model runs only in CPU mode."""
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    if server_args.dtype == "auto":
        server_args.dtype = "float32"
    if server_args.speculative_algorithm:  # SGLang may then look up the model's class
        from sglang.srt.models.registry import ModelRegistry

        ModelRegistry.register("unified_cache.cpu.models", overwrite=True)


def _start(
    server_args: SglangObject, stage: int, stack: ExitStack, reasons: list[str]
) -> KVCacheConfigurator | None:
    _resolve(server_args, reasons)
    try:
        if server_args.radix_cache_backend and not reasons:
            with collecting(reasons):
                sharing.decide(server_args)
        ranks = SpawnRanks(world_rank=stage * resolving_view(server_args).tp_size)
        stack.enter_context(use_context(create_context(server_args, role="scheduler", ranks=ranks)))
        config = ModelConfig.from_server_args(server_args)  # afresh, as a worker reads it
        reasons += _misfits(config)
        if server_args.radix_cache_backend:
            with collecting(reasons):
                _ask_the_cache(config, reasons)
        return _configurator(server_args, config, stage)
    except Exception:
        if reasons:  # the error follows from a step that a refusal cut short
            return None
        raise


def _misfits(model: ModelConfig) -> Iterator[str]:
    """Why the model cannot be divided between the ranks. A server finds that as it builds it."""
    heads, ranks = model.num_attention_heads, get_parallel().attn_tp_size
    if heads % ranks:
        yield f"{ranks} ranks cannot share {heads} attention heads. Change --tp-size."
    if (stages := get_parallel().pp_size) > model.num_hidden_layers:
        yield f"{stages} stages cannot share {model.num_hidden_layers} layers. Lower --pp-size."


def _ask_the_cache(config: ModelConfig, reasons: list[str]) -> None:
    reasons += reasons_from_config(config, cache_class().refusals)


def _configurator(server_args: SglangObject, model: ModelConfig, stage: int) -> KVCacheConfigurator:
    """Build the configurator as a model runner does, but with no weights and no device."""
    stages = get_parallel().pp_size
    speculation = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    if not speculation.is_none():
        release().choose_kernels(model)
    # A checkpoint may declare FP8 KV.
    quantization = model.quantization and get_quant_config(model, LoadConfig(), {})
    layers = SimpleNamespace(quant_config=quantization)
    if stages > 1:
        layers.start_layer, layers.end_layer = get_pp_indices(
            model.num_hidden_layers, stage, stages
        )
    runner = SimpleNamespace(
        model=layers,
        model_config=model,
        dtype=model.dtype,
        spec_algorithm=speculation,
        draft_attention_backend=None,
    )
    ModelRunner.configure_kv_cache_dtype(runner)
    given = {
        "device": "cpu",
        "attn_dp_size": get_parallel().attn_dp_size,
        "pp_size": stages,
        "pp_group": SimpleNamespace(rank_in_group=stage),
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
        "layer_info": resolve_layer_indices(
            model=layers, model_config=model, is_draft_worker=False
        ),
    }
    required = (each for each in fields(KVCacheConfigurator) if each.default is MISSING)
    return KVCacheConfigurator(**{each.name: None for each in required if each.init} | given)


@contextmanager
def _on_a_gpu() -> Iterator[None]:
    """Let SGLang settle its defaults as it would on the `assumed_gpu`."""
    QUANTIZATION_METHODS.setdefault("mxfp4", Mxfp4Config)  # SGLang lists it only on a GPU
    _, capability, gib = assumed_gpu.get()
    major, minor = capability
    with (
        override_platform(
            is_cuda=True,
            is_sm90=major == _HOPPER,
            is_hopper_with_cuda_12_3=major == _HOPPER,
            is_sm100=major == _BLACKWELL,
            is_sm100_or_sm110=major == _BLACKWELL,
            is_sm110=False,
            is_sm120=False,
            is_blackwell=major == _BLACKWELL,
            has_flashinfer=True,
            device_sm=10 * major + minor,
            device_capability=capability,
        ),
        patching.replaced(
            {
                "torch.cuda.get_device_capability": lambda *_: capability,
                "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity": lambda _: gib << 10,
            }
        ),
    ):
        yield


# SGLang's parser, and its checks of the flags


def with_config_file(line: Line) -> Line:
    """The same line, with the flags from its --config spelled out."""
    if any(word.startswith("--config=") for word in line.flags):
        raise LaunchError("SGLang ignores --config=FILE. Write --config FILE, with a space.")
    if "--config" not in line.flags:
        return line
    plugin.register()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    with _parsing():
        flags = ConfigArgumentMerger(parser).merge_config_with_args(list(line.flags))
    return replace(line, flags=tuple(map(str, flags)))


def without_dynamos_flags(line: Line) -> tuple[Line, list[str]]:
    """What Dynamo's worker hands on to SGLang, and the names of the flags that it does not."""
    if line.has("--disagg-config"):
        raise LaunchError("Dynamo's --disagg-config is not read. Give that section's flags.")
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    known = parser._option_string_actions
    names = (group[0].partition("=")[0] for group in line.groups())
    others = [name for name in names if not any(flag.startswith(name) for flag in known)]
    line = line.without(*others, exactly=True)
    if line.value_of("--disaggregation-mode") in ("agg", "pd"):  # Dynamo's names for none
        line = line.without("--disaggregation-mode", exactly=True)
    return line, others


def parse(flags: Sequence[str]) -> SglangObject:
    """The `ServerArgs` that SGLang's own parser makes of the flags. Raises LaunchError."""
    plugin.register()
    with _parsing():
        return prepare_server_args(list(flags))


def _resolve(server_args: SglangObject, reasons: list[str]) -> None:
    """Settle the defaults. A server stops at SGLang's first objection; this collects them all."""

    def go_on_after(step: Callable[..., object]) -> Callable[..., None]:
        def run(*args: object) -> None:
            with collecting(reasons):
                step(*args)

        return run

    steps = {
        f"{pipeline.__name__}.{name}": go_on_after(getattr(pipeline, name))
        for name in ("run_hook", "run_post_process_pass")
    }
    with collecting(reasons), patching.replaced(steps):
        server_args.resolve_once()
        server_args.check_server_args()


@contextmanager
def collecting(reasons: list[str]) -> Iterator[None]:
    """If SGLang refuses the launch in this block, add why to `reasons`, and go on after it."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        if _is_refusal(error):
            reasons += {_reason_of(error)} - set(reasons)
        elif not reasons:  # otherwise the error follows from a step that a refusal cut short
            raise


def _is_refusal(error: Exception) -> bool:
    """Whether SGLang raised this on purpose, to refuse a launch."""
    says_no = isinstance(error, ValueError | AssertionError | RuntimeError)
    return says_no and _NO_RANKS not in str(error)


def _reason_of(error: Exception) -> str:
    said = " ".join(str(getattr(error, "reason", error)).split())
    return said or f"A check in SGLang fails: {traceback.extract_tb(error.__traceback__)[-1].line}"


@contextmanager
def _parsing() -> Iterator[None]:
    """Turn the exit of SGLang's parser into a LaunchError, and keep it from changing logging."""
    complaint = io.StringIO()
    try:
        with (
            patching.replaced({"logging.basicConfig": lambda **_: None}),
            quietly(),
            redirect_stderr(complaint),
            redirect_stdout(io.StringIO()),
        ):
            yield
    except SystemExit:
        cause = complaint.getvalue().rpartition(": error: ")[2].strip() or "they start no server."
        raise LaunchError(f"SGLang does not take these flags: {cause}") from None
    except Exception as error:  # such as from a file of flags
        raise LaunchError(f"SGLang does not take these flags: {error}") from None
