"""The device pools of SGLang 0.5.23: its allocators, and the table of rows for states."""

from array import array

import torch
from sglang.srt.managers.schedule_batch import Req, ReqKvInfo
from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.unified_hybrid_swa import UnifiedSWAAllocatorBase
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import coalesce_ranges, free_kv_row_segments
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from unified_cache.core.tree.key import Key, Namespace
from unified_cache.engine.pools import Pools, StatePool, is_all_window
from unified_cache.engine.role import Role


class AllocatorPools(Pools):
    window_names = window_types = (ComponentType.SWA,)
    window_host_pools = (PoolName.SWA,)
    allocator: BaseTokenToKVPoolAllocator
    rows: HybridReqToTokenPool

    def __init__(self, params: CacheInitParams, has_window: bool, has_state: bool) -> None:
        has_window = has_window and not is_all_window(params.token_to_kv_pool_allocator)
        super().__init__(params, (params.swa_retain_window,) * has_window, has_state)
        self._model_needs_windows = params.swa_gates_prefix_match

    def needs_windows(self, role: Role) -> bool:
        # Such a decode server ends a hit before the last window, which it receives whole.
        receives = role is Role.DECODE and self.page > 1
        receives = receives and hasattr(self.allocator, "alloc_extend_swa_tail")
        return self._model_needs_windows and not receives

    def key(self, radix_key: RadixKey) -> Key:
        namespace = radix_key.extra_key, radix_key.cache_salt
        return Key(radix_key.token_ids, namespace, radix_key.limit, self.bigram)

    def key_of(self, req: Req, tokens: "array[int]", limit: int) -> Key:
        namespace = req.extra_key, req.cache_salt or None
        return Key(tokens, namespace, limit, self.bigram)

    def radix_key(self, tokens: "array[int]", namespace: Namespace) -> RadixKey:
        return RadixKey(tokens, namespace[0], self.bigram, None, namespace[1])

    def tenant(self, namespace: Namespace) -> str:
        return str(namespace[1] or namespace[0] or "")

    def cacheable_length(self, req: Req, up_to: int) -> int:
        if self.all_window and (req.kv.swa_evict_floor or req.kv.max_evicted_seqlen):
            return min(up_to, self.window_floor(req.kv))
        return up_to

    def window_floor(self, kv: ReqKvInfo) -> int:
        return kv.swa_dead_lo(self.page)

    def sent(self, req: Req) -> range:
        return range(req.disagg_decode_prefix_len, req.start_send_idx)

    def protect(self, kv: ReqKvInfo, length: int) -> None:
        kv.cache_protected_len = kv.cache_inserted_len = length

    def shares_memory(self) -> bool:
        return isinstance(self.allocator, UnifiedSWAAllocatorBase)

    def slot_bytes(self) -> tuple[int, ...]:
        allocator = self.allocator
        if not (self.shares_memory() or allocator.mamba_full_cache_donor()):
            return ()
        state = allocator.mamba_allocator.entry_bytes if self.has_state else 0
        windows = [allocator.swa_attn_allocator.entry_bytes for _ in self.windows]
        return allocator.full_attn_allocator.entry_bytes, state, *windows

    def shared_bytes(self) -> int:
        return self.allocator.unified_buffer.total_bytes

    def available_window_slots(self) -> int:
        return self.allocator.swa_available_size()

    def free_kv(self, slots: Tensor) -> None:
        allocator = self.allocator.full_attn_allocator if self.windows else self.allocator
        allocator.free_segment(slots, start_pos=0)

    def free_window(self, window: int, partners: Tensor) -> None:
        self.allocator.free_swa_segment(partners, start_pos=0)

    def free_row(self, kv: ReqKvInfo, ranges: list[tuple[int, int]]) -> None:
        cursor = kv.get_evicted_seqlen(ComponentType.SWA)
        if len(ranges) != 1 or cursor > ranges[0][0]:
            row = self.row(kv)
            free_kv_row_segments(
                self.allocator,
                [(row[start:end], start) for start, end in coalesce_ranges(ranges)],
                swa_evicted_seqlen=cursor,
                swa_dead_lo=kv.swa_dead_lo(self.allocator.page_size),
            )
        elif (start := ranges[0][0]) < (end := ranges[0][1]):
            # What a checkpoint leaves is one short range with all its slots, which needs no plan.
            self.allocator.free_segment(self.row(kv)[start:end], start_pos=start)

    def move_window(self, window: int, source: Tensor, target: Tensor) -> None:
        allocator = self.allocator
        if self.shares_memory():
            self.rebind_pages(allocator.swa_attn_allocator, source, target)
            allocator.swa_attn_allocator.clear_inverse_history()
        else:
            slots = self.window_source(window, source)
            allocator.clear_full_to_swa_mapping(source)
            allocator.set_full_to_swa_mapping(target, slots)

    def window_source(self, window: int, partners: Tensor) -> Tensor:
        return self.allocator.translate_swa_indices_for_transfer(partners).to(torch.int64)

    def bind_window(self, window: int, partners: Tensor, slots: Tensor) -> None:
        self.allocator.set_full_to_swa_mapping(partners, slots)

    def states_per_path(self) -> int:
        return get_exec().mamba.mamba_max_states_per_path

    def donate_state(self, req: Req, replacement: Tensor) -> Tensor:
        return self.rows.donate_mamba_ping_pong_slot(req, replacement)

    def state_pool(self) -> StatePool:
        return self.rows.mamba_pool

    def take_state(self) -> Tensor | None:
        return self.rows.mamba_allocator.alloc(1)

    def free_states(self, slots: Tensor) -> None:
        self.rows.mamba_allocator.free(slots)

    def copy_state(self, source: Tensor, target: Tensor) -> None:
        translate = self.rows.translate_mamba_indices
        self.rows.mamba_pool.copy_from(translate(source), translate(target))

    def free_request_states(self, req: Req, keep: int | None) -> None:
        self.rows.free_mamba_cache(req, mamba_ping_pong_track_buffer_to_keep=keep)

    def restart_replay(self, slots: Tensor) -> None:
        pending = self.rows.mamba_pool.replayssm_write_pos
        if pending is not None:
            pending.index_fill_(0, self.rows.translate_mamba_indices(slots), 0)

    def settle_replay(self, kv: ReqKvInfo) -> int:
        pending = self.rows.mamba_pool.replayssm_write_pos
        if pending is None:
            return 0
        slot = self.rows.translate_mamba_indices(kv.mamba_pool_idx)
        steps = int(pending[slot])
        pending[slot] = 0
        return steps
