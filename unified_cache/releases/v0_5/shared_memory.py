"""Mends for SGLang 0.5.23's shared memory."""

from collections.abc import Callable
from dataclasses import dataclass

from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS, AddReqResult, PrefillAdder
from sglang.srt.mem_cache.base_prefix_cache import MatchResult
from sglang.srt.plugins.hook_registry import HookType

from unified_cache.cache.api import Cache
from unified_cache.core.tree.slots import FULL, STATE, WINDOW
from unified_cache.engine.hooks import require_hook
from unified_cache.engine.objects import Adder, Allocator, Req, Rows, SglangObject, TreeCache
from unified_cache.engine.role import Role, current_role

# SGLang's scheduler can follow one chunked prefill at a time, but 0.5.23 can admit a second.
#
# On shared memory, a prompt's last chunk is cut short if there is no room for its output. Room and
# chunk budget are then left for the next request, and if that is cut too, an assertion stops the
# server. 1.0.1 makes the newcomer wait, and so does this hook.


def admit_one_at_a_time() -> None:
    target = f"{PrefillAdder.__module__}.{PrefillAdder.__name__}._select_prefill_admission"
    risk = "two chunked prefills could stop the server. Remove --enable-unified-memory"
    require_hook(target, _after_selecting, HookType.AFTER, risk)


def _after_selecting(
    admission: SglangObject, adder: Adder, *_: object, has_chunked_req: bool = False, **__: object
) -> SglangObject:
    """Nothing has been allocated or loaded for the request yet."""
    if isinstance(admission, AddReqResult) or not isinstance(adder.tree_cache, Cache):
        return admission
    is_taken = has_chunked_req or adder.new_chunked_req is not None
    return AddReqResult.OTHER if is_taken and admission.is_chunked else admission


# SGLang 0.5.23 admits a prefill against free memory and what each token pool could evict.
#
# In shared memory, cached states can hold the bytes that a long prompt needs. SGLang would then
# refuse it for ever, even with nothing else to do, unless the cache gives those bytes up unasked.
#
# It also leaves a request's tracking slots out of its budget. They come out of the same bytes, so a
# prefill could then find no room for its KV, which stops the server.


def budget_for_tracking() -> None:
    target = f"{PrefillAdder.__module__}.{PrefillAdder.__name__}._request_slot_reserve_for_req"
    risk = "a prefill could be admitted without room. Remove --enable-unified-memory"
    require_hook(target, _with_tracking, HookType.AFTER, risk)


def _with_tracking(tokens: int, adder: Adder, req: Req, **_: object) -> int:
    if not (adder._mamba_slot_cost and isinstance(adder.tree_cache, Cache)):
        return tokens
    return tokens + _tracking_slots(adder.tree_cache, req) * int(adder._mamba_slot_cost)


def _tracking_slots(cache: Cache, req: Req) -> int:
    """Those that the request has yet to take."""
    has_them = req.kv.mamba_ping_pong_track_buffer is not None
    return 0 if has_them else int(cache.req_to_token_pool.mamba_initial_tracking_slots)


@dataclass(frozen=True)
class SharedAdmission:
    """Evicts only for a request that is alone. The end of another may bring the room."""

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
            if cache.pools.windows:  # they lie between the states' free bytes and the FULL pool
                window = budget.swa_tokens(length - done, output, chunk_limit=self._chunk)
                allocator.ensure_capacity(total + page, window + page)
            return is_admitted()

        if is_admitted():
            return False
        contents, pools = cache.contents, [STATE, *[WINDOW] * len(cache.pools.windows), FULL]
        everything = [(pool, contents.accounts.evictable(pool)) for pool in pools]
        contents.evictor.evict(everything, is_admitted_once_packed)
        return True


# In shared memory, one pool's free bytes reach another only when SGLang moves pages.
#
# SGLang 0.5.23 moves none while a copy to or from the host is under way. It can admit a prefill on
# room that needs a move, and then start a load for the same batch. The allocation fails, and that
# stops the server. With these hooks, an allocation that would fail waits for the copies first.

_STATES = "sglang.srt.mem_cache.allocation.ensure_mamba_capacity"
_RISK = "a copy could leave a prefill no room. Remove --enable-unified-memory"


def wait_for_copies_when_short(allocator: Allocator) -> None:
    tokens = f"{type(allocator).__module__}.{type(allocator).__name__}.evict_to_free_tokens"
    require_hook(tokens, _room_for_tokens, HookType.AROUND, _RISK)
    require_hook(_STATES, _room_for_states, HookType.AROUND, _RISK)


def _room_for_tokens(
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


def _room_for_states(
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
