"""The host tier in process: SGLang's host pools and controller, with copies that take time."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from sglang.srt.mem_cache.l2_transfer import TransferCompletion

from unified_cache.engine.objects import Batch, SglangObject, TreeCache
from unified_cache.replay.release import release

WRITE_POLICIES = ("write_through", "write_through_selective", "write_back")
WORKER = SimpleNamespace(register_hicache_layer_transfer_counter=lambda _: None)
"""All that a cache asks of the model's worker."""


def host_tier(write_policy: str = "write_through", ratio: float = 2) -> dict[str, object]:
    """The `server_args` for host pools that are `ratio` times the device's."""
    return {
        "enable_hierarchical_cache": True,
        "hicache_write_policy": write_policy,
        "hicache_ratio": ratio,
        "hicache_host_memory_fraction": None,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
    }


class Copy:
    """One submission to a stream, and the event that SGLang records behind it."""

    def __init__(
        self, stream: "deque[Copy]", transfers: list[SglangObject], run: Callable[[], object]
    ) -> None:
        self.transfers = transfers
        self.age = 0
        self.moved = False
        self._stream = stream
        self._run = run

    def move_data(self) -> None:
        if not self.moved:
            self.moved = True
            self._run()

    def query(self) -> bool:
        return self not in self._stream

    def synchronize(self) -> None:
        while not self.query():
            self._stream.popleft().move_data()

    def wait(self, stream: object = None) -> None:
        self.synchronize()


class _ForwardStream:
    def wait_event(self, copy: Copy) -> None:
        """Move the data now, as later GPU work would find it. The scheduler's poll comes later."""
        copy.move_data()


class Link:
    """The two streams between device and host. It does nothing for a cache without a host tier.

    Data moves at the last moment at which a GPU could move it, so a slot that is freed or read too
    soon shows wrong contents.
    """

    def __init__(self, cache: TreeCache) -> None:
        self.delay: float = 0
        """How many polls a copy stays unfinished for, unless it is waited for. May be infinite."""
        self.writes: deque[Copy] = deque()
        self.loads: deque[Copy] = deque()
        self.wait_for_store: Callable[[], object] = partial(time.sleep, 0.001)
        self._cache = cache
        self._attached = cache.cache_controller is not None
        if self._attached:
            controller = cache.cache_controller
            controller.write_fence_stream = controller.load_fence_stream = _ForwardStream()
            engine = controller.l2_transfer_engine
            engine.submit_device_to_host = _deferred(self.writes, engine.submit_device_to_host)
            engine.submit_host_to_device = _deferred(self.loads, engine.submit_host_to_device)

    @property
    def busy(self) -> bool:
        """Whether the cache still waits for a copy or for the store. A server is then not idle."""
        cache = self._cache
        copies = self._attached and (cache.ongoing_write_through or cache.ongoing_load_back)
        return bool(copies) or self.uses_store()

    def uses_store(self) -> bool:
        if not (self._attached and self._cache.enable_storage):
            return False
        storage = self._cache.contents.storage
        return bool(storage.backups.queue or storage.fetches.voters())

    def poll(self) -> None:
        """What a server does before it plans a step."""
        if not self._attached:
            return
        self._cache.flush_pending_backups()
        for copy in [*self.writes, *self.loads]:
            copy.age += 1
            if copy.age > self.delay:
                copy.synchronize()
        self._cache.check_hicache_events()
        if self.uses_store():  # a fetch takes two polls, and a server polls far more often
            self._cache.check_hicache_events()

    def finish(self, waits_for_store: bool = True) -> None:
        """Let every copy end now, and tell the cache."""
        delay, self.delay = self.delay, 0
        self.poll()
        while waits_for_store and self.uses_store():
            self.wait_for_store()
            self.poll()
        self.delay = delay

    def before_forward(self, batch: Batch) -> None:
        """Start the batch's loads, and wait for their data as its layers would."""
        if not self._attached or self._cache.ready_to_load_host_cache() < 0:
            return
        # SGLang copies a hit's state without waiting for the loads, so that copy goes first.
        if batch.mamba_cow_src_indices is not None:
            states = release().state_pool(batch.req_to_token_pool, batch.token_to_kv_pool_allocator)
            slots = batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices
            states.buffers.copy_from(*map(states.locate, slots))
            batch.mamba_cow_src_indices = batch.mamba_cow_dst_indices = None
        for copy in self.loads:
            copy.move_data()


def _deferred(stream: deque[Copy], submit: Callable[..., object]) -> Callable[..., SglangObject]:
    def enqueue(transfers: list[SglangObject], **options: object) -> SglangObject:
        copy = Copy(stream, transfers, partial(submit, transfers, **options))
        stream.append(copy)
        return TransferCompletion(copy, copy, timing_enabled=False)

    return enqueue
