"""Pools and a prefix cache, built as a server builds them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import sglang
from sglang.srt.environ import envs
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.utils import get_eviction_strategy
from sglang.srt.runtime_context import (
    get_context,
    get_exec,
    get_memory,
    get_observability,
    get_parallel,
)

from unified_cache import plugin
from unified_cache.core.policies import make_policy
from unified_cache.cpu.kernels.memory import (
    allocation_kernels,
    extend_pages,
    host_kernels,
    host_stand_ins,
)
from unified_cache.engine import patching
from unified_cache.engine.flags import DEFAULT_POLICY, POLICY_VARIABLE
from unified_cache.engine.objects import SglangObject
from unified_cache.replay import host, pools, storage
from unified_cache.replay.release import release
from unified_cache.replay.settings import CHECKPOINT_LEVEL, Settings

VOCABULARY = 150_000
MODEL_CONFIG = SimpleNamespace(
    vocab_size=VOCABULARY,
    token_id_vocab_size=VOCABULARY,
    is_encoder_decoder=False,
    hf_config=SimpleNamespace(),
    hf_text_config=SimpleNamespace(),
)
# The storage tier asks for these, which only a real process group sets.
_ONE_RANK = {"tp_rank": 0, "pp_rank": 0, "attn_cp_rank": 0, "attn_dcp_rank": 0}


class Slots(NamedTuple):
    """A count for each pool. It is 0 for a pool that the shape lacks."""

    full: int = 0
    window: int = 0
    state: int = 0


class LeakError(AssertionError):
    """Slots are lost, or counted twice."""


class Engine:
    """The pools and the cache of one replay. It works only inside `configured`."""

    def __init__(self, settings: Settings, server_args: SglangObject) -> None:
        self.settings = settings
        page = settings.page
        self.capacity = Slots(
            0 if settings.all_window else settings.tokens // page * page,
            settings.window_tokens // page * page if settings.has_window else 0,
            settings.states if settings.has_state else 0,
        )
        self.rows, self.allocator = pools.build(settings, *self.capacity[:2])
        if settings.has_state:
            self.states = release().state_pool(self.rows, self.allocator)
        self.cache = registry.create_tree_cache(self._build_context(server_args))
        self.link = host.Link(self.cache)
        layout = pools.layout_of(settings)
        self._checker = release().invariant_checker(layout, self.cache, *self.capacity[:2])

    def _build_context(self, server_args: SglangObject) -> SglangObject:
        settings, memory = self.settings, get_memory()
        params = CacheInitParams(
            disable=memory.disable_radix_cache,
            req_to_token_pool=self.rows,
            token_to_kv_pool_allocator=self.allocator,
            page_size=settings.page,
            is_eagle=settings.eagle,
            eviction_policy=memory.radix_eviction_policy,
            eviction_policy_config=memory.radix_eviction_policy_config,
            enable_kv_cache_events=get_observability().kv_events_config is not None,
            enable_session_radix_cache=memory.enable_session_radix_cache,
            enable_mamba_extra_buffer=settings.tracks_states,
            enable_mamba_extra_buffer_lazy=(
                settings.has_state and settings.strategy == "extra_buffer_lazy"
            ),
            chunked_prefill_size=settings.chunk,
            sliding_window_size=settings.window if settings.has_window else None,
            decoder_swa_bounded_replay=get_exec().features.enable_decoder_swa_bounded_replay,
            swa_gates_prefix_match=settings.window_gates and not settings.window_ring,
        )
        return registry.TreeCacheBuildContext(
            server_args=server_args,
            params=params,
            is_hybrid_swa=settings.has_window,
            is_hybrid_ssm=settings.has_state,
            enable_hierarchical_cache=memory.enable_hierarchical_cache,
            disable_radix_cache=memory.disable_radix_cache,
            tp_worker=host.WORKER,
            model_config=MODEL_CONFIG,
            tp_size=1,
            tp_rank=0,
            tp_group=None,
            full_tokens_per_layer=self.capacity.full if settings.has_window else None,
        )

    @property
    def has_storage(self) -> bool:
        return self.cache.cache_controller is not None and self.cache.enable_storage

    def free(self) -> Slots:
        """With shared pools, a count is negative while that pool is over its share."""
        return Slots(*(size - used for size, used in zip(self.capacity, self.used(), strict=True)))

    def used(self) -> Slots:
        """What the cache and the requests hold together."""
        allocator, settings = self.allocator, self.settings
        if settings.shared:
            return Slots(
                allocator.full_attn_allocator.allocated_count(),
                sum(pool.allocated_count() for pool in release().window_allocators(allocator)),
                allocator.mamba_allocator.allocated_count() if settings.has_state else 0,
            )
        full, window, states = self.capacity
        if settings.has_window:
            full -= 0 if settings.all_window else allocator.full_available_size()
            window = allocator.size_swa - allocator.swa_available_size()
        else:
            full -= allocator.available_size()
        if settings.has_state:
            states -= self.states.slots.available_size()
        return Slots(full, window, states)

    def can_decode(self, tokens: int) -> bool:
        """Whether that many slots can be had. With shared pools, asking evicts for them."""
        settings = self.settings
        if settings.shared:
            return release().make_room_to_decode(self.cache, tokens)
        full, window, _ = map(sum, zip(self.free(), self.evictable(), strict=True))
        paged_window = settings.has_window and not settings.window_ring
        return (settings.all_window or tokens <= full) and (not paged_window or tokens <= window)

    def evictable(self) -> Slots:
        cache, settings = self.cache, self.settings
        return Slots(
            cache.full_evictable_size(),
            release().window_size(cache, "evictable") if settings.has_window else 0,
            cache.mamba_evictable_size() if settings.has_state else 0,
        )

    def check_idle(self) -> None:
        """The leak check that SGLang's scheduler runs whenever it has no request."""
        checker = self._checker
        leaks, messages = checker._check_all_pools(checker.pool_stats_observer.get_pool_stats())
        if leaks:
            raise LeakError("\n".join(messages))
        with envs.SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE.override(True):
            checker._check_req_pool()
        with release().tree_check_enabled():
            checker._check_tree_cache()


@contextmanager
def open_engine(settings: Settings) -> Iterator[Engine]:
    """SGLang's configuration is global, so only the innermost open engine may be used."""
    with configured(settings) as server_args:
        yield Engine(settings, server_args)


@contextmanager
def configured(settings: Settings) -> Iterator[SglangObject]:
    """Set SGLang up as a server with these settings would be, and yield its `ServerArgs`."""
    plugin.register()
    capacity = settings.storage_bytes
    with (
        patching.environment(settings.environment),
        patching.replaced(release().stand_ins),
        _without_a_gpu() if settings.device == "cpu" else nullcontext(),
        nullcontext() if capacity is None else storage.modelled(capacity, settings.slot_bytes),
        get_context().override_server_args(**_server_args(settings)) as server_args,
        get_parallel().override(**_ONE_RANK)
        if get_memory().enable_hierarchical_cache
        else nullcontext(),
    ):
        yield server_args


def _server_args(settings: Settings) -> dict[str, object]:
    return {
        "device": settings.device,
        "attention_backend": "torch_native" if settings.device == "cpu" else "triton",
        "page_size": settings.page,
        "enable_unified_memory": settings.shared,
        "chunked_prefill_size": settings.chunk,
        "schedule_policy": settings.schedule,
        "radix_cache_backend": settings.backend,
        "radix_eviction_policy": settings.policy or "lru",
        "radix_eviction_policy_config": settings.policy_config,
        "_radix_eviction_policy_explicitly_set": settings.policy is not None,
        "mamba_radix_cache_strategy": settings.strategy if settings.has_state else "no_buffer",
        "_mamba_cache_chunk_size": max(settings.state_chunk, settings.page),
        **({} if settings.storage_bytes is None else host.host_tier() | storage.SERVER_ARGS),
        **settings.server_args,
    }


@contextmanager
def _without_a_gpu() -> Iterator[None]:
    """Replace the parts of SGLang that need a GPU."""
    replacements = {
        "sglang.srt.mem_cache.allocator.paged.alloc_extend_naive": extend_pages,
        **allocation_kernels(),
        **host_stand_ins(),
    }
    gpu_only = host_kernels()
    with patching.replaced(gpu_only | replacements, may_lack=gpu_only):
        yield


def resolve_policy(settings: Settings) -> str:
    """The name of the policy that will run. Raises ValueError if the cache would refuse it.

    A replay needs this check of its own, since SGLang's argument checks do not run in one.
    """
    if CHECKPOINT_LEVEL in settings.server_args and not release().has_checkpoint_levels:
        raise ValueError(
            f"SGLang {sglang.__version__} has no checkpoint levels: it always works as level 3."
        )
    options = dict(settings.policy_config or {})
    if settings.backend:
        name = settings.policy or os.environ.get(POLICY_VARIABLE, "").strip() or DEFAULT_POLICY
        make_policy(name.lower(), options)
        return name
    name = settings.policy or "lru"
    try:
        get_eviction_strategy(name, options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"stock SGLang {sglang.__version__} refuses {name!r}: {error}") from None
    return name
