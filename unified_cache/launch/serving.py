"""The replay that stands for the server which a launch line starts."""

from collections.abc import Sequence
from typing import NamedTuple

from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import (
    get_context,
    get_exec,
    get_memory,
    get_parallel,
    get_schedule,
    mamba_cache_chunk_size,
)
from sglang.srt.server_args import ServerArgs

from unified_cache.engine.flags import flag_of, is_order_typed
from unified_cache.launch.dry_run import launched
from unified_cache.launch.line import LaunchError, assumed_gpu
from unified_cache.launch.pool_sizes import server_pools
from unified_cache.names import BACKEND, OWN_POLICIES
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings, shape_of
from unified_cache.replay.step_times import GIVE_RATES, Deployment, NoStepTimesError
from unified_cache.sizing.budget import slot_bytes_of
from unified_cache.sizing.rule import ServerPools, Sizes

# Fields of `ServerArgs` that change hits, and that SGLang's code in a replay reads for itself.
_CARRIED = (
    "disable_overlap_schedule",
    "disable_radix_cache",
    "enable_decoder_swa_bounded_replay",
    "enable_priority_scheduling",
    "mamba_max_states_per_path",
    "mamba_track_interval",
    "max_prefill_tokens",
    "schedule_low_priority_values_first",
)
# Fields that steer a server's scheduler, but not a replay's.
_IGNORED = (
    "enable_dynamic_chunking",
    "enable_mixed_chunk",
    "enable_prefill_delayer",
    "max_queued_requests",
    "prefill_max_requests",
    "schedule_conservativeness",
)
# Features that a replay refuses, each with its value when it is off.
_NOT_PLAYED = {
    "disaggregation_mode": "null",
    "enable_lmcache": False,
    "enable_hisparse": False,
}


class Serving(NamedTuple):
    settings: Settings
    pools: ServerPools
    has_storage: bool
    """Whether that server has a store, which the settings leave out."""


def serving(flags: Sequence[str], memory: int, concurrency: int, cache: str | None) -> Serving:
    """`cache` is our name, or None for stock's. Raises LaunchError."""
    sizes, rows, *_ = pools = server_pools(flags, cache, memory)
    with launched(flags, cache) as configurator:
        schedule, memory_flags, model = get_schedule(), get_memory(), configurator.model_config
        slot_bytes, shared = slot_bytes_of(configurator), memory_flags.enable_unified_memory
        policy = _policy(configurator, cache)
        chunk = schedule.chunked_prefill_size
        caches_states = sizes.states and not memory_flags.disable_radix_cache
        is_fcfs_typed = schedule.schedule_policy == "fcfs" and is_order_typed()
        settings = Settings(
            backend=cache,
            policy=policy,
            policy_config=memory_flags.radix_eviction_policy_config if policy else None,
            shape=shape_of(sizes._replace(tokens=slot_bytes.tokens)),
            window=configurator.sliding_window_size or Settings.window,
            strategy=get_exec().mamba.mamba_radix_cache_strategy
            if caches_states
            else Settings.strategy,
            state_chunk=mamba_cache_chunk_size() if caches_states else Settings.state_chunk,
            window_gates=not get_exec().features.enable_encoder_swa_bounded_replay,
            eagle=configurator.spec_algorithm.is_eagle(),
            shared=shared,
            slot_bytes=slot_bytes,
            page=schedule.page_size,
            tokens=sizes.tokens,
            window_tokens=sizes.window_tokens,
            states=sizes.states,
            schedule=schedule.schedule_policy,
            chunk=chunk if chunk and chunk > 0 else max(model.context_len, sizes.tokens),
            max_running=min(concurrency, rows),
            queued=max(concurrency - rows, 0),
            states_per_request=0,  # SGLang has allowed for them in `rows`
            server_args=_server_args(configurator, slot_bytes, sizes),
            # A replay's own flags cannot show that the default was typed.
            environment={"UNIFIED_CACHE_ADMISSION": "0"} if is_fcfs_typed else {},
        )
        return Serving(settings, pools, memory_flags.hicache_storage_backend is not None)


def differences(flags: Sequence[str], longest: int) -> list[str]:
    """Notes on how a replay differs from that server. `longest` is the trace's longest request.

    Raises LaunchError for a feature without which a replay would mean nothing.
    """
    with launched(flags, BACKEND, reasons=[]) as configurator:
        for name, unset in _NOT_PLAYED.items():
            if get_context().config_leaf(name) != unset:
                raise LaunchError(f"a replay cannot play {flag_of(name)}. Remove it.")
        return _notes(configurator, longest)


def deployment_of(flags: Sequence[str]) -> Deployment:
    """What the step times of one replica depend on.

    Raises NoStepTimesError for a server whose replicas or stages wait for each other.
    """
    with launched(flags, BACKEND, reasons=[]) as configurator:
        parallel = get_parallel()
        is_coupled = parallel.attn_dp_size > 1 or parallel.pp_size > 1
        deployment = Deployment(
            model_path=configurator.server_args.model_path,
            gpu=assumed_gpu.get().name,
            tensor_ranks=parallel.tp_size,
            expert_ranks=parallel.ep_size,
            has_fp8_kv="float8" in str(configurator.kv_cache_dtype),
        )
    if is_coupled:
        raise NoStepTimesError(
            "kernel times do not cover DP attention or pipeline stages."
            f" Measure one replica, and {GIVE_RATES}."
        )
    return deployment


def _policy(configurator: KVCacheConfigurator, cache: str | None) -> str | None:
    """None leaves each cache its default. Stock has none of our own policies."""
    name = get_memory().radix_eviction_policy
    if name == "lru" and not configurator.server_args._radix_eviction_policy_explicitly_set:
        return None
    return name if cache or name not in OWN_POLICIES else None


def _server_args(
    configurator: KVCacheConfigurator, slot_bytes: Sizes, sizes: Sizes
) -> dict[str, object]:
    fields = {name: get_context().config_leaf(name) for name in _CARRIED}
    if _is_changed(configurator, CHECKPOINT_LEVEL):
        fields[CHECKPOINT_LEVEL] = get_context().config_leaf(CHECKPOINT_LEVEL)
    memory = get_memory()
    if memory.enable_hierarchical_cache:
        device = sizes.bytes_at(slot_bytes)
        ratio = memory.hicache_size * 1e9 / device if memory.hicache_size else memory.hicache_ratio
        fields |= host_tier(memory.hicache_write_policy, ratio)
    return fields


def _is_changed(configurator: KVCacheConfigurator, name: str) -> bool:
    """Whether the line changes a field from SGLang's default. A release may lack the field."""
    default = ServerArgs(model_path="")
    return getattr(configurator.server_args, name, None) != getattr(default, name, None)


def _notes(configurator: KVCacheConfigurator, longest: int) -> list[str]:
    changed = (name for name in _IGNORED if _is_changed(configurator, name))
    notes = [f"{flag_of(name)} is not played." for name in changed]
    if get_schedule().enable_priority_scheduling and not get_schedule().disable_priority_preemption:
        notes.append("priorities order the queue, but no request is preempted.")
    if longest > (context := configurator.model_config.context_len):
        notes.append(f"requests over {context:,} tokens are played, though the server takes none.")
    if get_memory().hicache_storage_backend:
        notes.append("storage is played only by `replay`, in a row of its own.")
    if configurator.pp_size > 1:
        notes.append("the pipeline's stages are played as one.")
    if not configurator.spec_algorithm.is_none():
        notes.append("the pools allow for speculation, but no drafts are played.")
    return notes
