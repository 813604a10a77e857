"""Copies between device and host through SGLang's transfer controller."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import count
from typing import Protocol

import torch
from sglang.srt.managers.cache_controller import HiCacheAck
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from torch import Tensor

from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine.pools import Pools
from unified_cache.host.points import Payload
from unified_cache.host.pools import HostPools
from unified_cache.metrics.monitor import Monitor


class Event(Protocol):
    def query(self) -> bool:
        """Whether the copy before it has ended."""


class Transfers:
    """Queues copies, and closes the `locks` of each once every rank has finished it."""

    def __init__(
        self,
        host: HostPools,
        *,
        pools: Pools,
        windows: list[PoolName],
        make_room_for_load: Callable[[int], bool],
        monitor: Monitor,
        streams_to_fence: Callable[[], list[torch.Stream]],
    ) -> None:
        self.write_policy: str = host.controller.write_policy
        self.writes: dict[int, ExitStack] = {}
        self.loads: dict[int, ExitStack] = {}
        self._host = host
        self._controller = host.controller
        self._pools = pools
        self._windows = windows
        self._make_room_for_load = make_room_for_load
        self._monitor = monitor
        self._names = {FULL: None, STATE: PoolName.MAMBA, **dict(enumerate(windows, WINDOW))}
        self._streams_to_fence = streams_to_fence
        self._fenced: deque[HiCacheAck] = deque()
        self._numbers = count(1)
        self._loaded_windows: list[PoolTransfer | None] = []

    @cached_property
    def host_capacity(self) -> dict[int, int]:
        """The slots of each pool that the host has."""
        return {
            pool: self._host.group.get_entry(name).host_pool.size
            for pool, name in self._names.items()
            if pool != STATE or self._pools.has_state
        }

    def host_shortfall(self, pool: int, slots: int) -> int:
        """How much the host must evict from a pool to have that many slots."""
        entry = self._host.group.get_entry(self._names[pool])
        if entry.host_pool.shared_allocation_domain is not None and entry.host_evict_fn:
            return 0  # only the controller can weigh pools that share their memory
        return max(slots - entry.host_pool.available_size(), 0)

    def write(self, payload: Payload, locks: ExitStack) -> Payload | None:
        """Allocate host slots and queue the copy. None if the host has no room."""
        kv = self._pools.no_slots if payload.kv is None else payload.kv
        parts = {
            name: PoolTransfer(name=name, device_indices=self._pools.window_source(number, slots))
            for number, (name, slots) in enumerate(zip(self._windows, payload.windows, strict=True))
            if slots is not None
        }
        if payload.state is not None:
            parts[PoolName.MAMBA] = PoolTransfer(name=PoolName.MAMBA, device_indices=payload.state)
        number = next(self._numbers)
        extra = self._host.with_sidecars(list(parts.values()), len(kv) > 0)
        host_kv = self._controller.write(kv, node_id=number, extra_pools=extra, flush=False)
        if host_kv is None:
            return None
        self.writes[number] = locks
        return self._payload(host_kv, {name: part.host_indices for name, part in parts.items()})

    def allocate(self, sizes: dict[int, int]) -> Payload | None:
        """Host slots that something other than the device will fill. None if there is no room."""
        # The controller asks for as many as there are device slots.
        wanted = {pool: torch.empty(size, dtype=torch.int8) for pool, size in sizes.items()}
        kv = wanted.pop(FULL, torch.empty(0, dtype=torch.int8))
        parts = [PoolTransfer(name=self._names[p], device_indices=n) for p, n in wanted.items()]
        if (room := self._controller.allocate_host_transfers(kv, parts or None)) is None:
            return None
        payload = self._payload(room[0], {part.name: part.host_indices for part in parts})
        return payload if len(kv) else payload._replace(kv=None)

    def last_write(self) -> Event | None:
        """Once this has passed, no copy that has been queued so far writes to the host."""
        self._controller.start_writing()
        acks = self._controller.ack_write_queue or self._fenced
        return acks[-1].finish_event if acks else None

    def after_writes(self, locks: ExitStack) -> None:
        """Close it when a load may read all that has been queued for the host so far."""
        if self.writes:
            self.writes[next(reversed(self.writes))].push(locks)
        else:
            locks.close()

    def load(
        self, payload: Payload, locks: ExitStack, state_copy: tuple[Tensor, Tensor] | None
    ) -> Payload | None:
        """Allocate device slots and queue the copy. None if the device has no room.

        `state_copy` names one more copy of a state: its host slot and its device slot.
        """
        kv = torch.empty(0, dtype=torch.int64) if payload.kv is None else payload.kv
        if len(kv) and not self._make_room_for_load(len(kv)):
            return None
        wanted = [
            *zip(self._windows, payload.windows, strict=True),
            (PoolName.MAMBA, payload.state),
        ]
        parts = {
            name: PoolTransfer(name=name, host_indices=slots)
            for name, slots in wanted
            if slots is not None
        }
        copies = list(parts.values())
        if state_copy is not None:
            source, target = state_copy
            copies.append(
                PoolTransfer(name=PoolName.MAMBA, host_indices=source, device_indices=target)
            )
        number, extra = next(self._numbers), self._host.with_sidecars(copies, len(kv) > 0)
        device_kv = self._controller.load(host_indices=kv, node_id=number, extra_pools=extra)
        if device_kv is None:
            return None
        self.loads[number] = locks
        for copy in copies:
            if copy.name == PoolName.MAMBA:
                self._pools.restart_replay(copy.device_indices)
        self._loaded_windows = [parts.get(name) for name in self._windows]
        return self._payload(device_kv, {name: part.device_indices for name, part in parts.items()})

    def aim_last_load(self) -> None:
        """Call once its window slots are bound to their FULL partners, which may rename them."""
        for number, part in enumerate(self._loaded_windows):
            if part is not None:
                part.device_indices = self._pools.window_target(number, part.device_indices)
        self._loaded_windows = []

    def _payload(self, kv: Tensor, parts: dict[PoolName, Tensor]) -> Payload:
        # Allocators return views, which would keep their whole free lists alive.
        own = {name: slots.clone() for name, slots in parts.items()}
        return Payload(
            kv.clone(), [own.get(name) for name in self._windows], own.get(PoolName.MAMBA)
        )

    def free_host_slots(self, pool: int, slots: Tensor) -> None:
        self._host.group.free(slots, pool=self._names[pool])

    def poll(self) -> None:
        """Every rank must call this equally often."""
        controller, fenced = self._controller, self._fenced
        while fenced and fenced[0].finish_event.query():
            self._monitor.copied(fenced.popleft(), "backup")
        # Ranks that take each step together have the same copies under way, so all skip together.
        if not (self.writes or self.loads or self._host.ranks.is_pipelined):
            return
        controller.start_writing()
        queues = controller.ack_write_queue, controller.ack_load_queue
        writes, loads = self._host.ranks.agree([_finished(queue) for queue in queues])
        self._complete(controller.ack_write_queue, writes, self.writes, "backup")
        self._complete(controller.ack_load_queue, loads, self.loads, "load_back")

    def finish_writes(self) -> None:
        """Wait for all writes. No agreement is needed, since every rank waits for the same."""
        if self.writes:
            self._controller.start_writing()
            queue = self._controller.ack_write_queue
            self._complete(queue, len(queue), self.writes, "backup")

    def guard_write_backs(self) -> None:
        """Their sources have been evicted, so no lock keeps those slots. Whatever writes there next
        must wait for the copies: on the device if possible, or else here.
        """
        if not (self.writes and self.write_policy == "write_back"):
            return
        controller, streams = self._controller, self._streams_to_fence()
        if not streams:
            self.finish_writes()
            return
        controller.start_writing()
        for ack in controller.ack_write_queue:
            for stream in streams:
                stream.wait_event(ack.finish_event)
            for number in ack.node_ids:
                self.writes.pop(number).close()
        self._fenced += controller.ack_write_queue
        controller.ack_write_queue.clear()

    def finish_fenced(self) -> None:
        """Wait for the copies that only the device has been waiting for."""
        while self._fenced:
            self._fenced[0].finish_event.synchronize()
            self._monitor.copied(self._fenced.popleft(), "backup")

    def finish_loads(self) -> None:
        """Likewise for the loads that have started. The rest wait for their batch."""
        queue = self._controller.ack_load_queue
        self._complete(queue, len(queue), self.loads, "load_back")

    def has_loaded(self, batch: int) -> bool:
        return self._controller.layer_done_counter.events[batch].finish_event.query()

    def _complete(
        self, queue: list[HiCacheAck], how_many: int, locks: dict[int, ExitStack], direction: str
    ) -> None:
        for _ in range(how_many):
            ack = queue.pop(0)
            ack.finish_event.synchronize()
            for number in ack.node_ids:
                locks.pop(number).close()
            self._monitor.copied(ack, direction)


def _finished(queue: list[HiCacheAck]) -> int:
    return next((at for at, ack in enumerate(queue) if not ack.finish_event.query()), len(queue))
