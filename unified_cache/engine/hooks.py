"""Every place where the cache hooks into SGLang, in one table.

Start-up installs from `TABLE`, and first checks that each target exists. If one does not, the
launch is refused or the log says what is lost. `releases/selection.py` reads the table too.

A wrapper is called with SGLang's function, and then that function's own arguments. Wrappers are
given by name, so that a process imports only those that it needs, and no other release's.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Literal

from sglang.srt.runtime_context import get_disagg, get_memory, get_schedule, get_serving, get_spec

from unified_cache.engine import patching
from unified_cache.engine.retraction import backs_up_to_host
from unified_cache.settings import StartupError, read_variables

logger = logging.getLogger(__name__)

Process = Literal["tokenizer", "scheduler"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Hooks:
    """The hooks that do one job. They are installed together or not at all."""

    process: Process = "scheduler"
    wrappers: Mapping[str, str]
    """For each target under `sglang.srt`, a "module:function" under `unified_cache`."""
    if_missing: str
    """Ends the message "Without our hook there, ...": what happens, and what to do about it."""
    is_required: bool = True
    is_needed: Callable[[], object] = lambda: True
    """Asked once the process knows its flags."""
    in_replays: bool = False
    """Whether any process that builds a cache needs them, though it is no server's."""
    only_with: str | None = None
    """A module under `sglang.srt`. An SGLang that lacks it has nothing to hook."""
    since: tuple[int, int] = (0, 0)
    until: tuple[int, int] | None = None
    """The first and the last SGLang release that they fit: (1, 0) stands for `releases/v1_0`."""


def _has_cache() -> bool:
    return not get_memory().disable_radix_cache


def _explains() -> bool:
    return _has_cache() and read_variables().explain


def _admits() -> bool:
    return _has_cache() and read_variables().admission


def _shares_memory() -> bool:
    return _has_cache() and get_memory().enable_unified_memory


def has_host_pools() -> bool:
    return _has_cache() and (get_memory().enable_hierarchical_cache or backs_up_to_host())


def _may_decode_with_overlap() -> bool:
    """A prefill server counts too, if it may become a decode server."""
    role, may_switch = get_disagg().disaggregation_mode, get_disagg().enable_pd_role_switch
    may_decode = role == "decode" or (role == "prefill" and may_switch)
    return may_decode and not get_schedule().disable_overlap_schedule


_SCHEDULER = "managers.scheduler.Scheduler"
_PARTS = "managers.scheduler_components"
_TOKENIZER = "managers.tokenizer_manager.TokenizerManager"
_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_ADDER = "managers.schedule_policy.PrefillAdder"
_ADDER_1_0 = f"{_PARTS}.prefill_admission.PrefillAdder"
_SHARED_0_5 = "releases.v0_5.shared_memory"
_SHARED_ALLOCATORS = (
    "unified_hybrid_swa.UnifiedSWATokenToKVPoolAllocator",
    "unified_hybrid_swa.UnifiedMambaSWATokenToKVPoolAllocator",
    "unified_mamba.UnifiedMambaTokenToKVPoolAllocator",
)
UPDATER = f"{_PARTS}.weight_updater.SchedulerWeightUpdaterManager"
_WEIGHTS = "storage.identity.weights"

_SALTS_IGNORED = "tenants would share hits. Install a tested release of SGLang"
_NO_EXPLANATION = "no reply could carry its explanation. Unset UNIFIED_CACHE_EXPLAIN"
_NO_SHARING = "Remove --enable-unified-memory, and set UNIFIED_CACHE_SHARED_MEMORY=0"
_NO_ADMISSION = "cold requests are never held back, so the cache can thrash"
_NO_BREAKPOINTS = "a model with states takes no checkpoint where a client asks for one"
_STATE_AHEAD = "a retracted request resumes from a wrong state. Add --disable-overlap-schedule"

TABLE: Mapping[str, Hooks] = {
    # Tenants
    "salts": Hooks(
        process="tokenizer",
        wrappers={f"{_TOKENIZER}.generate_request": "engine.salts:read_from_body"},
        if_missing=_SALTS_IGNORED,
    ),
    "salts in tokenizer workers": Hooks(
        process="tokenizer",
        wrappers={
            "managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": (
                "engine.salts:tell_workers"
            )
        },
        if_missing=_SALTS_IGNORED,
        is_needed=lambda: get_serving().tokenizer_worker_num > 1,
    ),
    "salts over gRPC": Hooks(
        process="tokenizer",
        wrappers={
            f"entrypoints.grpc_bridge.RuntimeHandle.submit_openai_{call}": "engine.salts:keep_body"
            for call in ("embed", "classify", "score", "rerank")
        },
        if_missing=_SALTS_IGNORED,
        only_with="entrypoints.grpc_bridge",
    ),
    "salts of embeddings": Hooks(
        wrappers={"managers.scheduler.Req.__init__": "engine.salts:give_to_request"},
        if_missing=_SALTS_IGNORED,
    ),
    # Start-up
    "early refusals": Hooks(
        wrappers={f"{_SCHEDULER}.init_model_worker": "releases.preflight:before_loading"},
        if_missing="a launch that gives wrong replies could start. Install a tested release",
    ),
    "sizing": Hooks(
        wrappers={
            f"{_CONFIGURATOR}._handle_max_mamba_cache": "sizing.choice:before_states",
            f"{_CONFIGURATOR}.config_from_budget": "sizing.choice:before_tokens",
            f"{_CONFIGURATOR}.resolve_max_num_reqs": "sizing.choice:cap_rows",
        },
        if_missing="the pools keep SGLang's split, which can cost most hits",
        is_required=False,
    ),
    "sizing req_to_token": Hooks(
        wrappers={"mem_cache.kv.sizing.size_plan": "releases.v1_0.sizing:cap_rows"},
        if_missing="SGLang's req_to_token table may take a tenth of shared memory",
        is_required=False,
        since=(1, 0),
    ),
    "trial prefills": Hooks(
        wrappers={
            f"{_PARTS}.dynamic_chunk_sizer.DynamicChunkSizer.profile_and_fit": (
                "startup.build:forget_trial_prefills"
            )
        },
        if_missing="pipeline stages would evict differently. Remove --enable-dynamic-chunking",
        is_needed=lambda: _has_cache() and get_schedule().enable_dynamic_chunking,
    ),
    # Hints. Admission's hooks come later, so that they run first.
    "hints in the body": Hooks(
        process="tokenizer",
        wrappers={
            f"{_TOKENIZER}.generate_request": "routes.fields:read_hints",
            f"{_TOKENIZER}._tokenize_one_request": "routes.fields:add_breakpoints",
        },
        if_missing="only /generate takes hints, and cache_control is ignored",
        is_required=False,
    ),
    "one chunked prefill": Hooks(
        wrappers={
            f"{_ADDER}._select_prefill_admission": f"{_SHARED_0_5}:admit_one_chunked_prefill",
        },
        if_missing="a second chunked prefill could stop the server. Use a tested SGLang release",
        is_needed=_has_cache,
        in_replays=True,
        until=(0, 5),
    ),
    "breakpoints, 0.5": Hooks(
        wrappers={
            f"{_ADDER}.add_one_req": "cache.breakpoints:first_chunk",
            f"{_ADDER}.add_chunked_req": "cache.breakpoints:later_chunk",
        },
        if_missing=_NO_BREAKPOINTS,
        is_required=False,
        is_needed=_has_cache,
        in_replays=True,
        until=(0, 5),
    ),
    "breakpoints": Hooks(
        wrappers={
            f"{_ADDER_1_0}.add_one_req": "cache.breakpoints:first_chunk",
            f"{_ADDER_1_0}.add_chunked_req": "cache.breakpoints:later_chunk",
        },
        if_missing=_NO_BREAKPOINTS,
        is_required=False,
        is_needed=_has_cache,
        in_replays=True,
        since=(1, 0),
    ),
    # Admission
    "admission, 0.5": Hooks(
        wrappers={
            "managers.schedule_policy.SchedulePolicy.calc_priority": (
                "admission.scheduler:order_in_place"
            ),
            f"{_ADDER}.add_one_req": "admission.scheduler:offer",
        },
        if_missing=_NO_ADMISSION,
        is_required=False,
        is_needed=_admits,
        in_replays=True,
        until=(0, 5),
    ),
    "admission": Hooks(
        wrappers={
            "managers.schedule_policies.planner.SchedulePlanner.calc_priority": (
                "admission.scheduler:order"
            ),
            f"{_ADDER_1_0}.add_one_req": "admission.scheduler:offer",
        },
        if_missing=_NO_ADMISSION,
        is_required=False,
        is_needed=_admits,
        in_replays=True,
        since=(1, 0),
    ),
    # Retraction and speculation
    "retraction on a decode server, 0.5": Hooks(
        wrappers={
            f"{_SCHEDULER}.update_running_batch": "releases.v0_5.retraction:update_running_batch",
            "managers.schedule_batch.ScheduleBatch.retract_decode": "engine.retraction:retract",
        },
        if_missing=_STATE_AHEAD,
        is_needed=_may_decode_with_overlap,
        until=(0, 5),
    ),
    "retraction on a decode server": Hooks(
        wrappers={
            f"{_SCHEDULER}.update_running_batch": "releases.v1_0.retraction:update_running_batch",
            "managers.schedule_batch.retract_decode": "engine.retraction:retract",
        },
        if_missing=_STATE_AHEAD,
        is_needed=_may_decode_with_overlap,
        since=(1, 0),
    ),
    "logprobs of retracted requests": Hooks(
        wrappers={
            f"{_PARTS}.batch_result_processor.SchedulerBatchResultProcessor"
            ".process_batch_result_prefill": "releases.v0_5.retraction:drop_skipped_logprobs"
        },
        if_missing="a request can get another's input logprobs. Remove --radix-cache-backend",
        until=(0, 5),
    ),
    "slots of a draft step": Hooks(
        wrappers={
            "mem_cache.kv.alloc.iteration_ids.IterationIds._cols": (
                "releases.v1_0.drafts:contiguous_slots"
            )
        },
        if_missing="a draft with sliding windows can stop the server, as it can with stock",
        is_required=False,
        is_needed=lambda: get_spec().speculative_algorithm,
        since=(1, 0),
    ),
    # Shared memory
    "admission to shared memory": Hooks(
        wrappers={
            f"{_ADDER}._request_slot_reserve_for_req": f"{_SHARED_0_5}:budget_for_tracking",
            "mem_cache.prefill_budget.PrefillBudget._available_and_evictable": (
                f"{_SHARED_0_5}:count_states_as_room"
            ),
        },
        if_missing=f"a prefill could stop the server. {_NO_SHARING}",
        is_needed=_shares_memory,
        until=(0, 5),
    ),
    "compaction of shared memory": Hooks(
        wrappers={
            "mem_cache.allocator.base.BaseTokenToKVPoolAllocator.evict_to_free_tokens": (
                f"{_SHARED_0_5}:spare_state_holes"
            )
        },
        if_missing="the scheduler spends longer on moving pages",
        is_required=False,
        is_needed=_shares_memory,
        until=(0, 5),
    ),
    "copies from shared memory": Hooks(
        wrappers={
            **{
                f"mem_cache.allocator.{name}.evict_to_free_tokens": f"{_SHARED_0_5}:room_for_tokens"
                for name in _SHARED_ALLOCATORS
            },
            "mem_cache.allocation.ensure_mamba_capacity": f"{_SHARED_0_5}:room_for_states",
        },
        if_missing="a copy could leave a prefill no room. Remove --enable-unified-memory",
        is_needed=lambda: _shares_memory() and has_host_pools(),
        until=(0, 5),
    ),
    # Storage. A store can be attached at any time, so these do not wait for one.
    "updates of the weights": Hooks(
        wrappers={
            f"{UPDATER}.update_weights_from_disk": f"{_WEIGHTS}:from_disk",
            f"{UPDATER}.update_weights_from_ipc": f"{_WEIGHTS}:from_tensors",
            f"{UPDATER}.begin_weight_update": f"{_WEIGHTS}:begin_update",
            f"{UPDATER}.end_weight_update": f"{_WEIGHTS}:end_update",
            f"{UPDATER}.release_memory_occupation": f"{_WEIGHTS}:release_memory",
            f"{UPDATER}.check_weights": f"{_WEIGHTS}:check",
        },
        if_missing="an update of the weights could go unseen, so no store can be attached",
        is_required=False,
        is_needed=has_host_pools,
    ),
    # What operators and clients are told
    "server info": Hooks(
        wrappers={
            f"{_SCHEDULER}.get_init_info": "metrics.server_info:add_to_init_info",
            f"{_PARTS}.internal_state.SchedulerInternalStateController.get_internal_state": (
                "metrics.server_info:add_to_internal_state"
            ),
        },
        if_missing="/server_info lacks the cache's version, policy and pools",
        is_required=False,
    ),
    "sending explanations": Hooks(
        wrappers={f"{_SCHEDULER}.get_output_streamer_class": "metrics.explanation:send"},
        if_missing=_NO_EXPLANATION,
        is_needed=_explains,
    ),
    "receiving explanations": Hooks(
        process="tokenizer",
        wrappers={f"{_TOKENIZER}.update_request_meta_info": "metrics.explanation:receive"},
        if_missing=_NO_EXPLANATION,
        is_needed=_explains,
    ),
    "explanations on the standard APIs": Hooks(
        process="tokenizer",
        wrappers={
            f"{_TOKENIZER}.generate_request": "routes.replies:collect",
            "entrypoints.http_server.ORJSONRoute.handle": "routes.replies:explain",
        },
        if_missing="only meta_info and the log carry explanations",
        is_required=False,
        is_needed=_explains,
    ),
}


def of_release(release: str) -> dict[str, Hooks]:
    """The part of the table that applies to a release, such as "v1_0"."""
    number = tuple(map(int, release.removeprefix("v").split("_")))
    return {
        job: hooks
        for job, hooks in TABLE.items()
        if hooks.since <= number <= (hooks.until or number)
        and (hooks.only_with is None or find_spec(f"sglang.srt.{hooks.only_with}"))
    }


def missing_targets(hooks: Hooks) -> list[str]:
    missing = []
    for target in (f"sglang.srt.{target}" for target in hooks.wrappers):
        try:
            patching.resolve(target)
        except patching.MissingTargetError:
            missing.append(target)
    return missing


def install(jobs: Iterable[Hooks]) -> None:
    """Install those that the launch needs, each at most once. Raises `StartupError`."""
    for hooks in jobs:
        if hooks.is_needed() and (cause := _try_to_install(hooks)):
            fault = f"{cause}. Without our hook there, {hooks.if_missing}."
            if hooks.is_required:
                raise StartupError(fault)
            logger.warning("unified-cache: %s", fault)


def _try_to_install(hooks: Hooks) -> str | None:
    """Return why not, if it fails."""
    try:
        for target in hooks.wrappers:
            patching.resolve(f"sglang.srt.{target}")
        for target, wrapper in hooks.wrappers.items():
            wrap_once(target, wrapper)
    except patching.MissingTargetError as error:
        return str(error)
    except ImportError as error:
        return f"our hook on sglang.srt.{target} does not fit this SGLang ({error})"
    return None


@cache
def wrap_once(target: str, wrapper: str) -> None:
    """The names are as in `Hooks.wrappers`."""
    around = resolve_name(f"unified_cache.{wrapper}")
    patching.wrap_everywhere(f"sglang.srt.{target}", partial(_wrapped, around))


def _wrapped(around: Callable[..., object], original: Callable[..., object]) -> object:
    @wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    return call
