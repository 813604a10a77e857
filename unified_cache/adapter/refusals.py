"""What a launch may ask for that this cache cannot do. None of it passes in silence."""

import logging

from sglang.srt.environ import envs
from sglang.srt.hardware_backend.mlx.runtime import use_mlx
from sglang.srt.mem_cache.registry import TreeCacheBuildContext
from sglang.srt.runtime_context import get_disagg, get_memory, get_observability

from unified_cache.adapter import StartupError

logger = logging.getLogger(__name__)

Refusal = tuple[object, str, str]
"""Whether the launch asks for it, its name, and why it cannot be had."""

_OWN_CACHE = "it is a prefix cache of its own"
_NO_STORAGE = "this cache has no tier behind the host"
_INSIDE_STOCK = (
    envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND,
    envs.SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM,
)


def check_launch(context: TreeCacheBuildContext, of_this_version: list[Refusal]) -> None:
    for asked, feature, reason in (*_of_every_version(context), *of_this_version):
        if asked:
            raise StartupError(
                f"{feature} is not supported: {reason}. Remove it, or --radix-cache-backend."
            )
    for switch in _INSIDE_STOCK:
        if switch.is_set():
            logger.warning(
                "unified-cache: %s has no effect. It tunes SGLang's own tree.", switch.name
            )


def _of_every_version(context: TreeCacheBuildContext) -> list[Refusal]:
    memory, checks = get_memory(), get_observability()
    host = context.enable_hierarchical_cache
    backup = get_disagg().disaggregation_decode_retraction_backup == "host_pool"
    all_window = context.is_hybrid_swa and context.full_tokens_per_layer == 0
    return [
        (memory.enable_lmcache, "--enable-lmcache", _OWN_CACHE),
        (memory.enable_flexkv, "--enable-flexkv", _OWN_CACHE),
        (memory.hicache_storage_backend, "--hicache-storage-backend", _NO_STORAGE),
        (
            host and memory.hicache_host_memory_mode == "buffer_only",
            "--hicache-host-memory-mode buffer_only",
            _NO_STORAGE,
        ),
        (
            host and all_window,
            "--enable-hierarchical-cache",
            "SGLang has no host tier for a model without full attention",
        ),
        (
            backup and all_window,
            "--disaggregation-decode-retraction-backup host_pool",
            "SGLang has no host pool for a model without full attention",
        ),
        (
            checks.kv_canary != "none" and checks.kv_canary_sweep_interval,
            "--kv-canary-sweep-interval",
            "SGLang's sweep walks only its own tree",
        ),
        (
            context.is_hybrid_ssm and use_mlx(),
            "SGLANG_USE_MLX",
            "MLX keeps recurrent states in a component of SGLang's own tree",
        ),
    ]


def c128_sidecar(asked: bool) -> Refusal:
    return asked, "DeepSeek V4 on an NPU", "its C128 pages need a component of SGLang's own tree"
