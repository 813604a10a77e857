"""How a decode server differs: it computes no prompt, but receives what it lacks of one.

That is FULL KV from its hit on, the last window only, and the state after the whole prompt.
"""

from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_disagg

if TYPE_CHECKING:
    from unified_cache.adapter.pools import Pools


def role() -> str:
    """/pd_role_switch changes it."""
    return get_disagg().disaggregation_mode


def is_decode_server() -> bool:
    return role() == "decode"


def receives_whole_windows(allocator: Any) -> bool:
    """If so, SGLang ends a hit before the last window, and a hit needs no window of its own."""
    return (
        is_decode_server()
        and allocator.page_size > 1
        and hasattr(allocator, "alloc_extend_swa_tail")
    )


def free_unwritten_windows(pools: "Pools", req: Any) -> None:
    """Call once a prompt has arrived. SGLang allocates more window slots than it fills."""
    for number, window in enumerate(pools.shape.windows):
        first = req.kv.kv_committed_len - window
        pools.retire_window(req, number, first - first % pools.shape.page)
