"""What a launch may ask for that this cache cannot do. None of it passes in silence.

Only the settings and a `Model` are read, so `unified-cache check` gets a server's answers.
"""

from collections.abc import Callable, Iterator
from functools import partial

from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.environ import envs
from sglang.srt.hardware_backend.mlx.runtime import use_mlx
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.runtime_context import (
    get_exec,
    get_memory,
    get_model,
    get_observability,
)

from unified_cache.engine.flags import policy_maker
from unified_cache.engine.model import Model, has_recurrent_layers, runs_on_transformers
from unified_cache.engine.retraction import backs_up_to_host, reasons_against_retraction
from unified_cache.host.retraction import BACKUP_FLAG
from unified_cache.settings import StartupError, read_tenant_names, read_variables
from unified_cache.startup.process import reasons_in_the_launcher
from unified_cache.storage.options import Options, obstacles, refusal_of

Refusal = tuple[object, str, str]
"""Whether the launch asks for it, its name, and why it cannot be had."""
ReleaseRefusals = Callable[[Model], list[Refusal]]

_PACKED_LAYOUTS = "page_head", "page_unified"
"""Their kernels take each layer's rows to lie next to each other on the device."""
_OWN_CACHE = "it is a prefix cache of its own"
_NO_HOST_POOL = "SGLang has no host pool for a model without full attention"
_NO_RETRIES_ASKED = 0, 8  # off, and SGLang's default
_INSIDE_STOCK = (
    envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND,
    envs.SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM,
)


def reasons_from_config(config: ModelConfig, of_release: ReleaseRefusals) -> list[str]:
    """All reasons. A server asks before it loads the weights, and `unified-cache check` too."""
    memory, reasons = get_memory(), list(reasons_in_the_launcher())
    if has_recurrent_layers(config) and runs_on_transformers(config):
        reasons.append(
            f"SGLang would run {config.hf_config.architectures[0]} on Transformers' code, where it"
            " keeps no recurrent state between steps, so replies would be wrong with any cache."
            " Use a model that SGLang implements, and no --model-impl."
        )
    reasons += reasons_to_refuse(Model.of(config), of_release, memory.disable_radix_cache)
    if memory.enable_hierarchical_cache and not memory.disable_radix_cache:
        reasons += _against_the_host_pools(config)
    return reasons


def reasons_to_refuse(model: Model, of_release: ReleaseRefusals, is_disabled: bool) -> list[str]:
    """Those that also hold where the cache is built without a server, as in a replay."""
    reasons = reasons_against_retraction(model.config)
    if is_disabled:
        return [*reasons, *_reasons_without_a_cache(model), *_faults_of(read_variables)]
    refused = (each for each in (*_of_every_release(model), *of_release(model)) if each[0])
    return [
        *reasons,
        *(_sentence(feature, reason) for _, feature, reason in refused),
        *_against_the_store(),
        *(f"{BACKUP_FLAG} cannot be used {obstacle}." for obstacle in _against_backups(model)),
        *_faults_in_settings(),
    ]


def _faults_in_settings() -> Iterator[str]:
    """What reading them would raise, but for the recording's path."""
    if faults := _faults_of(read_variables):
        yield from faults
        return
    policy = get_memory().radix_eviction_policy, get_memory().radix_eviction_policy_config
    yield from _faults_of(partial(policy_maker, *policy), read_tenant_names)
    if envs.SGLANG_RUST_SERVER.get() and not read_variables().allow_rust_server:
        # No Python sees the body of a request to that server, so no hook can rescue its salt.
        yield (
            "SGLANG_RUST_SERVER drops cache_salt on /v1/completions and other routes, so tenants"
            " would share hits. Unset it. Or, if clients send salts only to /generate and"
            " /v1/chat/completions, or none at all, set UNIFIED_CACHE_ALLOW_RUST_SERVER=1."
        )


def _faults_of(*readers: Callable[[], object]) -> list[str]:
    faults = []
    for read in readers:
        try:
            read()
        except StartupError as error:
            faults.append(error.reason)
    return faults


def _reasons_without_a_cache(model: Model) -> list[str]:
    """SGLang's own stand-in then runs. It would refuse these without naming the flag."""
    if not backs_up_to_host() or not (model.has_state or model.all_window):
        return []
    if model.all_window:
        return [f"{BACKUP_FLAG} is not supported: {_NO_HOST_POOL}. Remove it."]
    return [
        f"{BACKUP_FLAG} cannot be used on a mamba model without a prefix cache. Add"
        " --disaggregation-decode-enable-radix-cache."
    ]


def _sentence(feature: str, reason: str) -> str:
    return f"{feature} is not supported: {reason}. Remove it, or --radix-cache-backend."


def idle_switches() -> list[str]:
    given = (switch.name for switch in _INSIDE_STOCK if switch.is_set())
    idle = [f"{name} has no effect. It tunes SGLang's own tree." for name in given]
    if get_memory().hicache_storage_prefetch_retry_poll_interval not in _NO_RETRIES_ASKED:
        flag = "--hicache-storage-prefetch-retry-poll-interval"
        idle.append(f"{flag} has no effect. A lookup that finds nothing is not repeated.")
    return idle


def _of_every_release(model: Model) -> list[Refusal]:
    memory, checks = get_memory(), get_observability()
    host = memory.enable_hierarchical_cache
    return [
        (memory.enable_lmcache, "--enable-lmcache", _OWN_CACHE),
        (memory.enable_flexkv, "--enable-flexkv", _OWN_CACHE),
        (
            memory.hicache_storage_backend and not host,
            "--hicache-storage-backend without --enable-hierarchical-cache",
            "storage lies behind the host tier",
        ),
        (
            host and memory.hicache_host_memory_mode == "buffer_only",
            "--hicache-host-memory-mode buffer_only",
            "this cache keeps resume points on the host",
        ),
        (
            host and model.all_window,
            "--enable-hierarchical-cache",
            "SGLang has no host tier for a model without full attention",
        ),
        (backs_up_to_host() and model.all_window, BACKUP_FLAG, _NO_HOST_POOL),
        (
            checks.kv_canary != "none" and checks.kv_canary_sweep_interval,
            "--kv-canary-sweep-interval",
            "SGLang's sweep walks only its own tree",
        ),
        (
            model.has_state and use_mlx(),
            "SGLANG_USE_MLX",
            "MLX keeps recurrent states in a component of SGLang's own tree",
        ),
    ]


def _against_the_store() -> Iterator[str]:
    memory = get_memory()
    if (name := memory.hicache_storage_backend) is None:
        return
    yield from (refusal_of(name, obstacle) for obstacle in obstacles(name))
    config = memory.hicache_storage_backend_extra_config
    try:
        Options.parse(name, config, memory.hicache_storage_prefetch_policy)
    except ValueError as error:
        yield refusal_of(name, str(error))


def _against_backups(model: Model) -> Iterator[str]:
    if not backs_up_to_host():
        return
    if model.keeps_keys_by_row:
        yield "with this model, since no host pool holds its indexer's newest keys"
    if model.has_state:
        # The slot may then lack the request's newest steps.
        mamba = get_exec().mamba
        if mamba.enable_linear_replayssm or mamba.enable_linear_replayssm_spec:
            yield "with ReplaySSM"


def c128_sidecar(asked: bool) -> Refusal:
    return asked, "DeepSeek V4 on an NPU", "its C128 pages need a component of SGLang's own tree"


def _against_the_host_pools(model: ModelConfig) -> Iterator[str]:
    memory = get_memory()
    layout, store = memory.hicache_mem_layout, memory.hicache_storage_backend
    is_latent = model.attention_arch == AttentionArch.MLA
    if memory.enable_unified_memory and not is_latent and layout in _PACKED_LAYOUTS:
        yield (
            f"--hicache-mem-layout {layout} cannot be used with --enable-unified-memory: SGLang"
            " cannot copy shared memory's rows to that layout. Use page_first."
        )
    # Such KV has host pools of its own class. `storage.pages.check_pools` asks the real ones.
    has_scales = get_model().kv_cache_dtype == "mxfp8" and not is_latent
    if store and has_scales and not _copies_whole_pages(model, store):
        cause = "--kv-cache-dtype mxfp8 keeps their scales apart"
        yield refusal_of(store, f"SGLang cannot give its host pages as bytes, since {cause}")


def _copies_whole_pages(model: ModelConfig, store: str) -> bool:
    """Behind shared FULL and SWA pools, SGLang can keep pages as they are, whatever they hold."""
    is_pair = model.is_hybrid_swa and not uses_ssm_state(model)
    is_shared = is_pair and get_memory().enable_unified_memory
    return bool(is_shared and HybridCacheController.supports_page_envelope_host(store))
