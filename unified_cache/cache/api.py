"""SGLang's prefix-cache interface. Most methods only pass a call on to a part of `Contents`.

A node handle is a core `Node`, and a lock's receipt a core `Lock`.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial, wraps
from types import SimpleNamespace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from sglang.srt.mem_cache.base_prefix_cache import (
    BasePrefixCache,
    CacheRequestOutcome,
    DecLockRefResult,
    InitLoadBackParams,
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
    TreeLock,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import RetractionBackup
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.hicache_storage import SidecarPoolSpec
from sglang.srt.mem_cache.pool_host import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_schedule, mamba_checkpoint_grid
from sglang.srt.server_args import ServerArgs
from sglang.srt.session.streaming_session import StreamingSession
from torch import Tensor

from unified_cache.admission.gate import Verdict
from unified_cache.cache.admit import Handle, Hit
from unified_cache.cache.contents import Contents
from unified_cache.cache.setup import Setup, Traits
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import FULL, STATE
from unified_cache.core.tree.tier import Lock, Match
from unified_cache.engine.flags import choose_policy, counts_priority
from unified_cache.engine.objects import Adder
from unified_cache.engine.pools import Pools
from unified_cache.engine.ranks import Ranks, SharedClock, mean_of_stages
from unified_cache.engine.request import Req, RequestLock, Row
from unified_cache.engine.role import Role, current_role
from unified_cache.host.pools import HostPools, build_host_pools, describe_components
from unified_cache.host.retraction import Retraction
from unified_cache.host.tier import HostHit
from unified_cache.metrics.monitor import Monitor
from unified_cache.metrics.storage import StorageMetrics
from unified_cache.settings import read_variables
from unified_cache.storage.store import Attachment

C = TypeVar("C", bound="Cache")
P = ParamSpec("P")
R = TypeVar("R")


def then_free(call: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """For each call that can give slots up. `sanity_check` fails after one that lacks this."""

    @wraps(call)
    def call_and_free(cache: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = call(cache, *args, **kwargs)
        cache.contents.reclaimer.free_due()
        return result

    return call_and_free


def _finished_turn_of(req: Req) -> str | None:
    """The id of the session in which the request has finished a turn, if it has."""
    if not req.finished() or req.finished_reason.to_json()["type"] == "abort":
        return None
    if req.session_id is None and req.session is not None:
        return req.session.session_id
    return req.session_id


class Receipt(NamedTuple):
    lock: Lock | None

    def to_dec_params(self) -> Lock | None:
        return self.lock


class Cache(BasePrefixCache):
    """Each release's subclass adds the calls that only it makes, eviction among them."""

    contents: Contents
    retraction: Retraction
    # SGLang reads these attributes as if this were its own cache.
    hicache_storage_pass_prefix_keys = False
    # Nothing that involves the store keeps the scheduler from being idle, or from a flush.
    ongoing_prefetch = ongoing_backup = ()
    storage_metrics_collector = None
    linker = None
    linker_attachment = None
    host_pool_group: HostPoolGroup | None = None

    def __init__(self, params: CacheInitParams, pools: Pools, traits: Traits) -> None:
        self.req_to_token_pool = params.req_to_token_pool
        self.token_to_kv_pool_allocator = params.token_to_kv_pool_allocator
        self.page_size = params.page_size
        self.disable = False
        self.enable_session_radix_cache = params.enable_session_radix_cache
        self.session = StreamingSession(self)
        self.tree_core = SimpleNamespace(is_eagle=pools.bigram)
        self.components = describe_components(pools)
        self.sidecar_pool_specs: list[SidecarPoolSpec] = []
        self.kv_events = KVCacheEventRecorder(
            enabled=params.enable_kv_cache_events,
            page_size=self.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        # Read before `Monitor` opens the recording, so that a bad setting leaves no file behind.
        new_policy, variables = choose_policy(params), read_variables()
        self.pools = pools
        self.monitor = Monitor(params, pools, variables)
        sizes = (pools.tokens(),), pools.capacity(), pools.slot_bytes()
        (tokens,), capacity, slot_bytes = (mean_of_stages(params, each) for each in sizes)
        self._setup = Setup(
            pools=pools,
            tokens=tokens,
            capacity=capacity,
            slot_bytes=slot_bytes,
            traits=traits,
            new_policy=new_policy,
            monitor=self.monitor,
            variables=variables,
            counts_priority=counts_priority(params.eviction_policy),
            clock=SharedClock(params, traits.isend),
            sessions=self.session,
            has_radix_sessions=self.enable_session_radix_cache,
            kv_events=self.kv_events,
            chunk=max(params.chunked_prefill_size or 0, 0) or get_schedule().max_prefill_tokens,
            state_grid=mamba_checkpoint_grid(self.page_size) if pools.has_state else 0,
            tracks_states=params.enable_mamba_extra_buffer,
            replays_window=params.decoder_swa_bounded_replay,
            make_room_for_state=self.make_room_for_state,
            make_room_for_load=self.make_room_for_load,
        )
        self._host_pools: HostPools | None = None
        self.attachment: Attachment | None = None
        self._build_contents()
        self.kv_events.record_all_cleared()  # a router may know the blocks of an earlier process
        if params.enable_metrics:
            self.init_metrics_collector()

    def init_metrics_collector(self) -> None:
        super().init_metrics_collector()
        self.monitor.export(self.metrics_collector, self.contents.usage)

    def reset(self) -> None:
        """Forget everything. The caller clears the device pools."""
        if self._host_pools is not None:
            self.wait_fenced_writes()
            self.contents.use_storage(None)
            self._host_pools.clear()
        self.session.slots.clear()
        self._replace_contents()
        self.kv_events.record_all_cleared()

    def _replace_contents(self) -> None:
        old = self.contents
        self._build_contents()  # first, so that the metrics' thread has left the old tiers
        old.close()

    def _build_contents(self) -> None:
        self.contents = Contents(self._setup, current_role(), self._host_pools)
        self.contents.use_storage(self.attachment.store if self.attachment else None)
        self.root_node = self.contents.device.tree.root
        self.has_gate, self.cuts = self.contents.gate is not None, self.contents.cuts

    def _follow_role(self) -> None:
        """/pd_role_switch empties the cache first, and changes the role afterwards."""
        role = self.contents.role
        if role is not Role.STANDALONE and role is not current_role():
            self.reset()

    def supports_swa(self) -> bool:
        return bool(self.pools.windows) or self.pools.all_window

    def supports_mamba(self) -> bool:
        return self.pools.has_state

    @abstractmethod
    def make_room_for_state(self) -> None: ...

    @abstractmethod
    def make_room_for_load(self, tokens: int) -> bool: ...

    # Match

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        if self.session.slots and (turn := self.session.try_match_prefix(params)) is not None:
            return turn
        self._follow_role()
        contents, key = self.contents, self.pools.key(params.key)
        if params.req is None:
            return self._match_result(contents.matcher.probe(key))
        later = self.gets_state_slot_later(params)
        return self._match_result(
            contents.admission.reserve(params.req, key, params.cow_mamba, later)
        )

    def _match_result(self, hit: Hit) -> MatchResult:
        handle, on_host, kv_depth = hit.handle, hit.host, hit.kv_depth
        depth, from_host = hit.depth, {}
        if on_host is not None and self.contents.host is not None:
            depth, missing = on_host.depth, on_host.depth - hit.depth
            windows = [min(window.length, missing) for window in self.contents.host.tier.windows]
            from_host = {
                "host_hit_length": missing,
                "mamba_host_hit_length": int(self.pools.has_state),
                **self.window_host_hits(windows),
            }
        return MatchResult(
            device_prefix_len=hit.depth,
            last_device_node=handle,
            last_host_node=on_host or handle,
            best_match_node=on_host or handle,
            full_kv_hit_length=kv_depth,
            swa_branching_seqlen=kv_depth if kv_depth > depth and self.pools.windows else None,
            mamba_branching_seqlen=hit.track_state_at if hit.track_state_at > depth else None,
            **from_host,
        )

    @abstractmethod
    def gets_state_slot_later(self, params: MatchPrefixParams) -> bool:
        """Whether the scheduler finds the request a working slot, once it is admitted."""

    @abstractmethod
    def window_host_hits(self, tokens: list[int]) -> dict[str, object]:
        """The fields of a `MatchResult` that say how much of each window a load takes."""

    def touch_prefix(self, key: RadixKey) -> None:
        """Protect a queued request's point. Its last token is always computed, so skip it."""
        usable = self.pools.key(key)
        if key.limit is None and usable.length:
            usable.length -= 1
        self.contents.admission.protect(self.contents.device.match(usable))

    def path_device_indices(self, node: Handle) -> Tensor:
        return self.contents.matcher.slots(node)

    def prefix_device_indices(self, req: Req) -> Tensor:
        return self.contents.matcher.slots(req.last_node, req.prefix_len)

    # Lock

    def lock(self, node: object) -> RequestLock | None:
        device = self.contents.device
        if isinstance(node, Match):
            node = device.point_at(node)
        # Host hits and streaming sessions have handles of their own, with nothing to lock here.
        return TreeLock(node, device.lock(node)) if isinstance(node, Node) else None

    @then_free
    def unlock(self, lock: RequestLock | None) -> None:
        if lock is not None:
            self.contents.device.unlock(lock.receipt)

    def inc_lock_ref(self, node: Handle) -> Receipt:
        lock = self.lock(node)
        return Receipt(None if lock is None else lock.receipt)

    def dec_lock_ref(self, node: Handle, params: Lock | None = None) -> DecLockRefResult:
        device = self.contents.device
        if params is None:
            params = device.receipt_for(device.point_at(node) if isinstance(node, Match) else node)
        self.unlock(TreeLock(node, params))
        return DecLockRefResult()

    # Admit. The first two are called by the hooks in `admission/scheduler.py`.

    def order_queue(self, queue: list[Req], policy: str, is_ranked: bool) -> None:
        self._follow_role()
        if self.contents.gate is not None:
            self.contents.gate.order(queue, policy, is_ranked)

    def judge(self, req: Req, adder: Adder) -> Verdict:
        contents = self.contents
        verdict = Verdict.ADMIT if contents.gate is None else contents.gate.judge(req, adder)
        if verdict is not Verdict.ADMIT:
            contents.restorer.unstage_state(req.kv)
            contents.reclaimer.free_due()
        return verdict

    @then_free
    def maybe_hand_to_session(self, req: Req) -> None:
        """SGLang calls this once a request has its slots, so it is our sign of an admission."""
        self._follow_role()  # a decode server may not have matched
        self.contents.admission.allocated(req)
        self.session.take(req)

    # Checkpoint

    def checkpoint(self, req: Req, *, up_to: int, **_: object) -> None:
        if req.session is None or not self.session.try_checkpoint(req, up_to=up_to):
            self.checkpoint_into_tree(req, up_to=up_to)

    @then_free
    def checkpoint_into_tree(self, req: Req, *, up_to: int) -> None:
        contents, lock = self.contents, req.lock
        req.last_node = lock.node if lock is not None and lock.node.end else self.root_node
        attempt = contents.admission.admit(req)
        if contents.events:
            with contents.events[0].in_session(req.session_id):
                contents.checkpoints.take(req, attempt, up_to)
        else:
            contents.checkpoints.take(req, attempt, up_to)
        if self.enable_session_radix_cache and (session_id := _finished_turn_of(req)) is not None:
            contents.radix_sessions.advance(session_id, req.session_generation, req.last_node)

    @then_free
    def advance_unpublished_req(self, req: Req) -> None:
        self.contents.windows.retire_passed(req, req.extend_end - self.pools.bigram)

    @then_free
    def insert(self, params: InsertParams) -> InsertResult:
        self._follow_role()
        return self.contents.inserter.insert(self.pools.key(params.key), params)

    # Decode

    def swa_retain_floor(self, req: Req, *, window: int | None = None) -> int | None:
        return self.contents.windows.retain_floor(req.kv, window)

    @then_free
    def release_swa(self, lock: RequestLock | None) -> None:
        self.contents.windows.unpin(lock)

    @then_free
    def release_swa_prefix_lock(self, req: Req) -> None:
        self.contents.windows.unpin_decoded(req)

    # Finish

    @then_free
    def claim_kv_row(self, req: Req) -> bool:
        return self.contents.finish.begin(req)

    @then_free
    def free_kv_row(self, /, kv: Row, ranges: list[tuple[int, int]], **_: object) -> None:
        self.contents.reclaimer.give_up_row(kv, ranges)

    @then_free
    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        self.contents.finish.end(req, checkpointed)

    # Sessions

    def session_records(self) -> dict[str, Row]:
        return {session_id: slot.kv for session_id, slot in self.session.slots.items()}

    def release_session(self, session_id: str) -> None:
        self.session.release_session(session_id)

    def open_radix_session(self, session_id: str) -> int:
        return self.contents.radix_sessions.open(session_id)

    def ensure_session_generation(self, session_id: str) -> int:
        return self.contents.radix_sessions.generation(session_id)

    def release_radix_session(self, session_id: str) -> None:
        self.contents.radix_sessions.close(session_id)

    # Accounts

    def evictable_size(self) -> int:
        return self.contents.accounts.evictable(FULL)

    def protected_size(self) -> int:
        return self.contents.accounts.protected(FULL)

    def full_evictable_size(self) -> int:
        return 0 if self.pools.all_window else self.contents.accounts.evictable(FULL)

    def full_protected_size(self) -> int:
        return 0 if self.pools.all_window else self.contents.accounts.protected(FULL)

    def mamba_evictable_size(self, include_pinned: bool = True) -> int:
        return self.contents.accounts.evictable(STATE)  # none is pinned without a linker

    def mamba_protected_size(self) -> int:
        return self.contents.accounts.protected(STATE)

    def total_size(self) -> tuple[int, int]:
        return self.contents.accounts.total()

    def all_values_flatten(self) -> Tensor:
        return self.contents.accounts.kv_slots()

    def all_mamba_values_flatten(self) -> Tensor:
        return self.contents.accounts.state_slots()

    def sanity_check(self) -> None:
        self.contents.accounts.check()

    def available_and_evictable_str(self) -> str:
        return self.contents.accounts.describe_pools()

    def pretty_print(self) -> None:
        print(self.contents.accounts.describe_nodes(), self.available_and_evictable_str(), sep="")

    # The host tier

    def init_hicache(self, server_args: ServerArgs, params: CacheInitParams) -> None:
        """Build SGLang's host pools and transfer controller, and start using them."""
        self._enable_metrics_flag = params.enable_metrics  # SGLang's builder reads it
        ranks = Ranks(params, self._setup.traits.pipeline_lag, self._setup.traits.isend)
        self._host_pools = host_pools = build_host_pools(self, server_args, params, ranks)
        self.retraction = Retraction(host_pools, self.pools, self.supports_mamba(), self.evict_host)
        collector = self.metrics_collector if params.enable_metrics else None
        metrics = partial(StorageMetrics, collector, self.monitor.leads)
        self.attachment = Attachment(host_pools, self.pools, metrics)
        self.attachment.start()
        self._replace_contents()

    def register_sidecar_pool(self, spec: SidecarPoolSpec, entry: PoolEntry | None = None) -> None:
        if entry is not None:
            self.cache_controller.register_host_pool_entry(entry)
        self.sidecar_pool_specs.append(spec)
        if self.attachment is not None:
            self.attachment.check_new_pool()

    def release_host_resources(self) -> None:
        if self._host_pools is not None:
            self.wait_fenced_writes()
            self.detach_storage_backend()
            self._host_pools.destroy()

    def evict_host(
        self, num_tokens: int, component_type: ComponentType = ComponentType.FULL
    ) -> int:
        host = self.contents.host
        return host.evict(self.components[component_type].pool, num_tokens) if host else 0

    def inc_host_lock_ref(self, handle: object) -> Receipt:
        host = self.contents.host
        return Receipt(host.tier.lock(point) if host and (point := host.loadable(handle)) else None)

    @then_free
    def dec_host_lock_ref(self, handle: object, params: Lock | None) -> None:
        if self.contents.host is not None and params is not None:
            self.contents.host.tier.unlock(params)

    def full_load_back_tokens(self, handle: HostHit) -> int:
        """At most this many: the device may hold some of them without a resume point."""
        return handle.depth - handle.device_depth

    @then_free
    def init_load_back(self, params: InitLoadBackParams) -> tuple[int, Node]:
        point = self.contents.restorer.load_back(params.req, params.best_match_node)
        return (0 if point is params.req.last_node else point.end - params.req.last_node.end), point

    def ready_to_load_host_cache(self) -> int:
        return self.cache_controller.start_loading() if self.contents.host else 0

    def flush_pending_backups(self) -> None:
        if self.contents.host is not None:
            self.cache_controller.start_writing()

    @then_free
    def check_hicache_events(self) -> None:
        if self.contents.host is not None:
            self.contents.host.transfers.poll()
            if self.contents.storage is not None:
                self.contents.storage.poll()

    @property
    def ongoing_write_through(self) -> dict[int, ExitStack]:
        return self.contents.host.transfers.writes if self.contents.host else {}

    @property
    def ongoing_load_back(self) -> dict[int, ExitStack]:
        return self.contents.host.transfers.loads if self.contents.host else {}

    def transfers_in_flight(self) -> bool:
        return bool(self.ongoing_write_through or self.ongoing_load_back)

    def wait_fenced_writes(self) -> None:
        if self.contents.host is not None:
            self.contents.host.transfers.finish_fenced()

    def is_load_back_event_done(self, consumer_index: int) -> bool:
        host = self.contents.host
        return consumer_index < 0 or host is None or host.transfers.has_loaded(consumer_index)

    def has_free_load_back_slot(self) -> bool:
        controller = self.cache_controller
        return len(controller.ack_load_queue) < controller.layer_done_counter.num_counters

    # Retraction to the host, on a decode server

    def validate_retraction_host_capacity(self) -> None:
        self.retraction.validate()

    @then_free
    def backup_kv_cache(self, req: Req) -> RetractionBackup | None:
        backup = self.retraction.back_up(req)
        if backup is None and self.contents.storage is not None:
            self.contents.storage.backups.drop_all()  # a slow store must not cost the request
            backup = self.retraction.back_up(req)
        return backup

    def restore_kv_cache(self, req: Req, backup: RetractionBackup) -> None:
        self.retraction.restore(req, backup)

    def discard_kv_cache_backup(self, backup: RetractionBackup) -> None:
        self.retraction.discard(backup)

    # The storage tier. A `request` is SGLang's handle of one attempt.

    @property
    def enable_storage(self) -> bool:
        return self.contents.storage is not None

    @then_free
    def attach_storage_backend(
        self,
        storage_backend: str,
        storage_backend_extra_config_json: str | None = None,
        served_model_name: str | None = None,
        hicache_storage_prefetch_policy: str | None = None,
        hicache_write_policy: str | None = None,
    ) -> tuple[bool, str]:
        if self.attachment is None or self.contents.host is None:
            return False, "unified-cache: storage needs --enable-hierarchical-cache."
        policies = hicache_storage_prefetch_policy, hicache_write_policy
        problem = self.attachment.attach(
            storage_backend, storage_backend_extra_config_json, *policies
        )
        if problem is not None:
            return False, f"unified-cache: {storage_backend} was not attached: {problem}."
        self.contents.use_storage(self.attachment.store)
        return True, f"unified-cache: {storage_backend} is attached."

    @then_free
    def detach_storage_backend(self) -> tuple[bool, str]:
        self.contents.use_storage(None)
        if self.attachment is not None:
            self.attachment.detach()
        return True, "unified-cache: no storage is attached now."

    @then_free
    def clear_storage_backend(self) -> bool:
        if self.attachment is None or self.attachment.store is None:
            return False
        if self.contents.storage is not None:
            self.contents.storage.backups.drop_all()
        self.attachment.store.clear()
        return True

    def is_root(self, handle: object) -> bool:
        return handle is self.root_node

    def is_backuped(self, handle: object) -> bool:
        """Always true, so that SGLang lets us prefetch from the store below any node."""
        return True

    def get_last_hash_value(self, handle: object) -> None:
        """None, since our objects' names do not use SGLang's hashes."""

    @then_free
    def prefetch_from_storage(self, request: Hashable, /, *_: object, **__: object) -> None:
        if self.contents.storage is not None:
            self.contents.storage.prefetch(request)

    def query_storage_hit_length(self, *_: object, **__: object) -> int:
        """A decode server would wait for the answer, so it leaves fetching to the prefill side."""
        return 0

    @then_free
    def check_prefetch_progress(self, request: Hashable, /) -> bool:
        return self.contents.storage is None or self.contents.storage.fetches.is_ready(request)

    def waiting_storage_span(self, request: Hashable) -> tuple[int, int] | None:
        return None if self.contents.storage is None else self.contents.storage.span(request)

    def pop_prefetch_loaded_span(self, handle: Hashable) -> tuple[int, int | None]:
        start, end = self.waiting_storage_span(handle) or (0, 0)
        return end - start, start if end else None

    def finish_storage_prefetch_admission(
        self, handle: Hashable, fulfilled_tokens: int, reason: str | None
    ) -> None:
        if self.contents.storage is not None:
            self.contents.storage.admitted(handle, fulfilled_tokens)

    def finish(self, handle: Hashable, outcome: CacheRequestOutcome) -> None:
        if self.contents.storage is not None:
            self.contents.storage.fetches.end(handle)
            self.contents.reclaimer.free_due()
