"""The device pools of SGLang 1.0.1, which its `KVStorage` names."""

import re
from array import array

from sglang.srt.managers.req import Req, ReqKvInfo
from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import window_sub_pool_of
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import free_kv_row_segments
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.kv.advance import coalesce_ranges
from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_TOKEN, TREE_WINDOW
from sglang.srt.mem_cache.kv_cache_builder import swa_gates_tree_prefix_match
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from unified_cache.core.tree.key import Key, Namespace
from unified_cache.engine.flags import launch_command, names_every_field
from unified_cache.engine.pools import Pools, StatePool, is_all_window
from unified_cache.engine.role import Role, current_role

# As a flag, which may be abbreviated, or as an argument of `Engine`.
_LEVEL_OPTION = re.compile(r"(^|\s)--hybrid-cache-c|[( ]hybrid_cache_checkpoints_level=")
_DEFAULT_LEVEL = 2


class StoragePools(Pools):
    allocator: BaseTokenToKVPoolAllocator
    window_names: tuple[str, ...]

    def __init__(self, params: CacheInitParams) -> None:
        self.storage = kv_storage_of(params.req_to_token_pool, params.token_to_kv_pool_allocator)
        slots = params.tree_slots or self.storage.tree_slots()
        names = {s: self.storage.tree_sub_pool(s.component, family=s.family) for s in slots}
        windows = [slot for slot in slots if slot.family == TREE_WINDOW]
        self._kv = next(names[slot] for slot in slots if slot.family == TREE_TOKEN)
        self._state = next((names[slot] for slot in slots if slot.family == TREE_STATE), None)
        if params.request_mamba_only:
            self._state = params.token_to_kv_pool_allocator.state.sub_pool
        if is_all_window(params.token_to_kv_pool_allocator):
            windows = []
        self.window_names = tuple(names[slot] for slot in windows)
        self.window_types = tuple(ComponentType.of(slot.component) for slot in windows)
        self.window_host_pools = tuple(slot.host_pool or PoolName.SWA for slot in windows)
        has_state = self._state is not None and not params.request_mamba_only
        super().__init__(params, tuple(slot.window for slot in windows), has_state)
        self._at_start = current_role(), params.swa_gates_prefix_match

    def needs_windows(self, role: Role) -> bool:
        # SGLang answers this for the role that it starts in, and never again.
        first_role, needed = self._at_start
        if role is first_role:
            return needed
        return swa_gates_tree_prefix_match(self.allocator, self.allocator.get_kvcache())

    def key(self, radix_key: RadixKey) -> Key:
        # For media, SGLang may salt the key itself. Events still name the request's own salt.
        namespace = radix_key.extra_key, radix_key.cache_salt, radix_key.request_cache_salt
        return Key(radix_key.token_ids, namespace, radix_key.limit, self.bigram)

    def key_of(self, req: Req, tokens: "array[int]", limit: int) -> Key:
        return self.key(RadixKey.from_req(req, tokens, limit=limit))

    def radix_key(self, tokens: "array[int]", namespace: Namespace) -> RadixKey:
        return RadixKey(tokens, namespace[0], self.bigram, None, namespace[1], namespace[2])

    def tenant(self, namespace: Namespace) -> str:
        return str(namespace[2] or namespace[0] or "")

    def cacheable_length(self, req: Req, up_to: int) -> int:
        if req.bidir_prefix_len >= 0:  # what follows attends to later tokens
            up_to = min(up_to, req.bidir_prefix_len)
        if self.all_window and (req.kv.window_evict_floor or req.kv.max_evicted_seqlen):
            up_to = min(up_to, self.window_floor(req.kv))
        return up_to

    def window_floor(self, kv: ReqKvInfo) -> int:
        return kv.window_dead_lo(self.page)

    def protect(self, kv: ReqKvInfo, length: int) -> None:
        kv.protect_prefix(length)
        kv.record_insert(length)

    def sent(self, req: Req) -> range:
        return range(0)  # until the last chunk, SGLang sends only what the tree owns

    def shares_memory(self) -> bool:
        return self.allocator.hands_out_virtual_ids

    def slot_bytes(self) -> tuple[int, ...]:
        if not self.shares_memory():
            return ()
        sizes = {band.sub_pool_name: band.entry_bytes for band in self.allocator.bands}
        state = sizes[self._state] if self.has_state else 0
        return sizes[self._kv], state, *(sizes[name] for name in self.window_names)

    def shared_bytes(self) -> int:
        return self.allocator.arena.total_bytes

    def available_window_slots(self) -> int:
        return self.allocator.window_available_size(self.window_names[0])

    def free_kv(self, slots: Tensor) -> None:
        if self.all_window:
            self.storage.free_token_rows(slots)
        else:
            self.storage.free_units(self._kv, slots)

    def free_window(self, window: int, partners: Tensor) -> None:
        self.storage.free_units(self.window_names[window], partners)

    def free_row(self, kv: ReqKvInfo, ranges: list[tuple[int, int]]) -> None:
        if len(self.windows) > 1:
            self.storage.free_row(kv, ranges)
        elif any(start < end for start, end in ranges):
            row, allocator = self.row(kv), self.allocator
            free_kv_row_segments(
                allocator,
                [(row[start:end], start) for start, end in coalesce_ranges(ranges)],
                window_evicted_seqlen=kv.get_evicted_seqlen(window_sub_pool_of(allocator)),
                window_dead_lo=kv.window_dead_lo(allocator.page_size),
            )

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        name = self.window_names[window]
        if self.shares_memory():
            # The storage's own rehoming checks its arguments on the host.
            pool = self.allocator.window_allocators[name]
            self.rebind_pages(pool.ids, source, target)
            pool.clear_inverse_history()
        else:
            self.storage.rehome_window(name, target, source)

    def window_source(self, window: int, partners: Tensor) -> Tensor:
        if self.shares_memory():
            return partners
        return self.storage.window_ids(self.window_names[window], partners)

    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        self.storage.bind_window(self.window_names[window], partners, slots)

    def window_target(self, window: int, slots: Tensor) -> Tensor:
        if self.shares_memory():
            slots = self.storage.owner_ids_of_window_rows(self.window_names[window], slots)
            self.storage.end_load_reservation(self.window_names[window])
        return slots

    def state_pool(self) -> StatePool:
        return self.allocator.state.pool

    def take_state(self) -> Tensor | None:
        return self.storage.take_state_slots(self._state, 1)

    def free_states(self, slots: Tensor) -> None:
        self.storage.free_state_slots(self._state, slots)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        self.storage.copy_state(self._state, source, target)

    def donate_state(self, req: Req, replacement: Tensor) -> Tensor:
        return self.storage.donate_tracking_slot(self._state, req, replacement)

    def free_request_states(self, req: Req, keep: int | None) -> None:
        self.storage.release_state(self._state, req, keep=keep)

    def restart_replay(self, slots: Tensor) -> None:
        self.storage.restart_replay(self._state, slots)

    def settle_replay(self, kv: ReqKvInfo) -> int:
        return self.storage.settle_replay(sub_pool=self._state, slot=kv.mamba_pool_idx)

    def states_per_path(self) -> int:
        # SGLang's default level is a cap too, but only a typed one is the operator's choice.
        command, mamba = launch_command(), get_exec().mamba
        typed = _LEVEL_OPTION.search(command) is not None
        if typed and names_every_field(command):
            typed = f"hybrid_cache_checkpoints_level={_DEFAULT_LEVEL}" not in command
        return mamba.mamba_path_state_cap if typed else mamba.mamba_max_states_per_path or -1
