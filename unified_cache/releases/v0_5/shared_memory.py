"""Mends five ways in which SGLang 0.5.23 stops, starves or slows a server on shared memory.

- It can admit a second chunked prefill, though it can follow only one.
- It leaves a request's tracking slots out of its budget.
- It refuses a long prompt for ever if cached states hold the bytes that the prompt needs.
- It fails an allocation that needs pages moved while a copy to or from the host is under way.
- At small pages, it moves thousands of them each time that states get back what KV has taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS, AddReqResult
from sglang.srt.mem_cache.base_prefix_cache import MatchResult

from unified_cache.cache.api import Cache
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine.objects import Adder, Allocator, Req, Rows, SglangObject, TreeCache
from unified_cache.engine.role import Role, current_role


def admit_one_chunked_prefill(
    select: Callable[..., SglangObject], adder: Adder, *args: object, **options: object
) -> SglangObject:
    """A prompt's last chunk is cut short if there is no room for its output, and on any pools a
    chunk may be cut at a breakpoint. Chunk budget is then left for the next request, and if that is
    cut too, an assertion stops the server. 1.0.1 makes the newcomer wait, and so does this. Nothing
    has been allocated for it yet.
    """
    admission = select(adder, *args, **options)
    if isinstance(admission, AddReqResult) or not isinstance(adder.tree_cache, Cache):
        return admission
    is_taken = options.get("has_chunked_req") or adder.new_chunked_req is not None
    return AddReqResult.OTHER if is_taken and admission.is_chunked else admission


def budget_for_tracking(
    reserve: Callable[..., int], adder: Adder, req: Req, **options: object
) -> int:
    """Tracking slots come out of the same bytes as KV, so a prefill could find no room left."""
    tokens = reserve(adder, req, **options)
    if not (adder._mamba_slot_cost and isinstance(adder.tree_cache, Cache)):
        return tokens
    if not adder.tree_cache.pools.windows:
        adder.rem_mamba_slots = None  # KV can be evicted for them, so the budget of tokens will do
    return tokens + _tracking_slots(adder.tree_cache, req) * int(adder._mamba_slot_cost)


def count_states_as_room(count: Callable[..., int], budget: SglangObject) -> int:
    """A cache that is mostly states would otherwise admit little, and no long prompt at all."""
    cache = budget.tree_cache
    if not (isinstance(cache, Cache) and cache.contents.device.shape.slot_bytes):
        return count(budget)
    kv, state, *_ = cache.contents.device.shape.slot_bytes
    return count(budget) + cache.contents.accounts.evictable(STATE) * state // kv


def spare_state_holes(
    make_room: Callable[..., bool | None],
    allocator: Allocator,
    tree_cache: TreeCache,
    num_tokens: int,
) -> bool | None:
    if isinstance(tree_cache, Cache):
        cast("SglangObject", tree_cache).spare_state_holes(num_tokens)
    return make_room(allocator, tree_cache, num_tokens)


def _tracking_slots(cache: Cache, req: Req) -> int:
    """The tracking slots that the request has yet to take."""
    has_them = req.kv.mamba_ping_pong_track_buffer is not None
    return 0 if has_them else int(cache.req_to_token_pool.mamba_initial_tracking_slots)


@dataclass(frozen=True)
class SharedAdmission:
    """With all three pools, SGLang admits a prefill against free memory and what each token pool
    could evict, which leaves out the bytes of cached states. So the cache gives those up unasked.

    It does so only for a request that is alone, since the end of another may bring the room.
    """

    _cache: Cache
    _chunk: int | None

    def make_room_to_start(self, req: Req, match: MatchResult) -> bool:
        """Return whether there was too little."""
        if self._rows_in_use() or current_role() is Role.DECODE:
            return False
        lock = self._cache.lock(match.last_device_node)
        was_short = self._make_room(req, match.device_prefix_len, match)
        self._cache.unlock(lock)
        return was_short

    def make_room_to_continue(self, req: Req) -> None:
        """The states of its earlier chunks may have taken what it was admitted with."""
        if req.extend_end < len(req.full_untruncated_fill_ids) and self._rows_in_use() == 1:
            self._make_room(req, req.extend_end, None)

    def _rows_in_use(self) -> int:
        rows = self._cache.req_to_token_pool
        return int(rows.size - rows.available_size())

    def _make_room(self, req: Req, done: int, match: MatchResult | None) -> bool:
        cache, allocator = self._cache, self._cache.token_to_kv_pool_allocator
        length = len(req.full_untruncated_fill_ids)
        output = max(req.sampling_params.max_new_tokens - len(req.output_ids), 0)
        output = min(output, CLIP_MAX_NEW_TOKENS)
        states = (not req.kv.holds_mamba) + (match.mamba_host_hit_length if match else 0)
        states += _tracking_slots(cache, req)
        overhead = cache.page_size + states * allocator.mamba_slot_full_token_cost()
        total, page = length - done + output + overhead, cache.page_size
        budget = allocator.create_prefill_budget(cache)

        def is_admitted() -> bool:
            fits, _ = budget.check_prefill(
                extend_input_len=length - done - (match.host_hit_length if match else 0),
                total_tokens=total,
                max_new_tokens=output,
                input_tokens=length,
                swa_host_hit_length=match.swa_host_hit_length if match else 0,
                chunk_limit=self._chunk,
            )
            return bool(fits)

        def is_admitted_once_packed() -> bool:
            # The windows lie between the states' free bytes and the FULL pool.
            window = budget.swa_tokens(length - done, output, chunk_limit=self._chunk)
            allocator.ensure_capacity(total + page, window + page)
            return is_admitted()

        if is_admitted():
            return False
        contents, pools = cache.contents, (STATE, WINDOW, FULL)
        everything = [(pool, contents.accounts.evictable(pool)) for pool in pools]
        contents.evictor.evict(everything, is_admitted_once_packed)
        return True


# One pool's free bytes reach another only when SGLang moves pages, and it moves none during a copy.
# It can admit a prefill on room that needs a move, and then start a load for the same batch. With
# these two hooks, an allocation that would fail waits for the copies first.


def room_for_tokens(
    make_room: Callable[..., bool | None],
    allocator: Allocator,
    tree_cache: TreeCache,
    num_tokens: int,
    **options: object,
) -> bool | None:
    """SGLang answers None if it has not looked whether the room is there."""
    answer = make_room(allocator, tree_cache, num_tokens, **options)
    has_room = allocator.available_size() >= num_tokens if answer is None else answer
    if has_room or not _finish_copies(tree_cache):
        return answer
    return make_room(allocator, tree_cache, num_tokens, **options)


def room_for_states(
    make_room: Callable[..., bool], req_to_token_pool: Rows, reqs: list[Req], tree_cache: TreeCache
) -> bool:
    arguments = req_to_token_pool, reqs, tree_cache
    return make_room(*arguments) or (_finish_copies(tree_cache) and make_room(*arguments))


def _finish_copies(cache: TreeCache) -> bool:
    """Return whether there were any. Every rank has the same, so they need not agree."""
    if not (isinstance(cache, Cache) and cache.contents.host and cache.transfers_in_flight()):
        return False
    cache.ready_to_load_host_cache()
    cache.contents.host.transfers.finish_writes()
    cache.contents.host.transfers.finish_loads()
    cache.contents.reclaimer.free_due()
    return True
