"""What a launch may ask for that this cache cannot do. None of it passes in silence.

Only the settings and a `Model` are read, so `unified-cache check` gets a server's answers.
"""

from collections.abc import Iterator

from sglang.srt.environ import envs
from sglang.srt.hardware_backend.mlx.runtime import use_mlx
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_exec,
    get_memory,
    get_observability,
)

from unified_cache.engine.flags import faults_in_settings
from unified_cache.engine.model import Model
from unified_cache.host.retraction import BACKUP_FLAG
from unified_cache.storage.options import Options, obstacles, refusal_of

Refusal = tuple[object, str, str]
"""Whether the launch asks for it, its name, and why it cannot be had."""

_OWN_CACHE = "it is a prefix cache of its own"
_NO_HOST_POOL = "SGLang has no host pool for a model without full attention"
_NO_RETRIES_ASKED = 0, 8  # off, and SGLang's default
_INSIDE_STOCK = (
    envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND,
    envs.SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM,
)


def reasons_to_refuse(model: Model, of_this_release: list[Refusal]) -> list[str]:
    refused = (each for each in (*_of_every_release(model), *of_this_release) if each[0])
    return [
        *(_sentence(feature, reason) for _, feature, reason in refused),
        *_against_the_store(),
        *(f"{BACKUP_FLAG} cannot be used {obstacle}." for obstacle in _against_backups(model)),
        *faults_in_settings(),
    ]


def reasons_without_a_cache(model: Model) -> list[str]:
    """SGLang's own stand-in then runs. It would refuse these without naming the flag."""
    if not _backs_up() or not (model.has_state or model.all_window):
        return []
    if model.all_window:
        return [f"{BACKUP_FLAG} is not supported: {_NO_HOST_POOL}. Remove it."]
    return [
        f"{BACKUP_FLAG} cannot be used on a mamba model without a prefix cache. Add"
        " --disaggregation-decode-enable-radix-cache."
    ]


def reasons_in_the_launcher() -> list[str]:
    """No scheduler could give these, since it would never load the plugin."""
    if not get_device().use_ray:
        return []
    return [_sentence("--use-ray", "SGLang loads no plugin in Ray's workers")]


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
        (_backs_up() and model.all_window, BACKUP_FLAG, _NO_HOST_POOL),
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


def _backs_up() -> bool:
    return bool(get_disagg().disaggregation_decode_retraction_backup == "host_pool")


def _against_backups(model: Model) -> Iterator[str]:
    if not _backs_up():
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
