"""In shared memory, one pool's free bytes reach another only when SGLang moves pages.

SGLang 0.5.23 moves none while a copy to or from the host is under way. It can admit a prefill on
room that needs a move, and then start a load for the same batch. The allocation fails, and that
stops the server. With these hooks, an allocation that would fail waits for the copies first.
"""

from collections.abc import Callable

from sglang.srt.plugins.hook_registry import HookType

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.required_hooks import require_hook
from unified_cache.releases.objects import Allocator, Req, Rows, TreeCache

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
