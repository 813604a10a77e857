"""SGLang's requests as the cache uses them on every release, and its own notes on each."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from unified_cache.core.history.attempt import Attempt
from unified_cache.core.tree.key import Namespace
from unified_cache.core.tree.node import Node
from unified_cache.core.tree.slots import Untracked
from unified_cache.core.tree.tier import Lock


class RequestLock(Protocol):
    """SGLang's `TreeLock`, as this cache fills it in."""

    node: Node
    receipt: Lock
    swa_released: bool


class Row(Protocol):
    """`req.kv`: who owns which part of one row of slots, and the request's state slots."""

    req_pool_idx: int
    cache_protected_len: int
    """The tree owns the row up to here."""
    kv_committed_len: int
    max_evicted_seqlen: int

    holds_mamba: bool
    mamba_pool_idx: Tensor
    """The working slot."""
    mamba_cow_src_index: Tensor | None
    """The state that the next forward pass copies into the working slot."""
    mamba_needs_clear: bool
    mamba_ping_pong_track_buffer: Tensor
    """The tracking slots."""
    mamba_ping_pong_empty: list[bool]
    mamba_last_track_idx: int
    mamba_next_track_idx: int
    mamba_last_track_seqlen: int | None
    mamba_prev_track_seqlen: int | None

    def get_evicted_seqlen(self, window: Hashable, /) -> int:
        """The window cursor: the request has given up its window slots before it."""

    def set_evicted_seqlen(self, window: Hashable, length: int, /) -> None: ...


class Session(Protocol):
    session_id: str


class FinishReason(Protocol):
    def to_json(self) -> Mapping[str, object]: ...


class TimeStats(Protocol):
    wait_queue_entry_time: float
    """By `perf_counter`."""


class HintAction(Protocol):
    action_type: str
    action_version: str
    payload: Mapping[str, object]


class HintEnvelope(Protocol):
    actions: Sequence[HintAction]


class Req(Protocol):
    rid: str
    cache_request_handle: Hashable
    """SGLang's name for the present attempt."""
    priority: int | None
    extra_key: str | None
    cache_salt: str | None
    kv_hints: HintEnvelope | None
    origin_input_ids: array[int]
    output_ids: array[int]
    full_untruncated_fill_ids: array[int]
    seqlen: int

    kv: Row
    lock: RequestLock | None
    last_node: Node
    """In a streaming session's turn it is the session's placeholder, and no `Node`."""
    prefix_len: int
    host_hit_length: int
    extend_end: int
    cached_tokens_host: int
    cached_tokens_storage: int
    swa_branching_seqlen: int | None
    mamba_branching_seqlen: int | None

    session: Session | None
    session_id: str | None
    session_generation: int | None
    finished_len: int | None
    finished_reason: FinishReason
    time_stats: TimeStats

    def finished(self) -> bool: ...


class Sessions(Protocol):
    """SGLang's `StreamingSession`, which keeps a row and a lock from one turn to the next."""

    slots: dict[str, SessionSlot]

    def borrowed_slot(self, req: Req, /) -> SessionSlot | None: ...

    def find_active_slot(self, req: Req, /) -> SessionSlot | None: ...

    def will_lend_record(self, req: Req | None, /) -> bool: ...

    def try_cache_finished_req(self, req: Req, /) -> bool: ...

    def release_session(self, session_id: str, /) -> None: ...


class SessionSlot(Protocol):
    kv: Row
    lock: RequestLock | None


class Hint(NamedTuple):
    lifetime: int
    """In milliseconds. It is 0 for a release."""


_ATTRIBUTE = "unified_cache"


class RequestNotes(Untracked):
    """All that the cache knows of one request."""

    attempt: Attempt | None = None
    """None between a retraction and the next match."""
    misses: Sequence[int] | None = None
    """Tokens for each reason, from the first admission on. Empty if the request does not count."""
    found: tuple[int, int] | None = None
    """The hit and how much of the prompt was known then, if they are to be explained."""
    is_logged: bool = False
    hint: Hint | None = None
    breakpoints: tuple[int, ...] = ()
    """After how many tokens its client wants checkpoints, in rising order."""
    has_read_hint: bool = False
    recording: tuple[float, Namespace] | None = None
    """When it was first admitted and under which namespace, if traffic is being recorded."""
    queued_ms: float | None = None
    leader: Attempt | None = None
    """The last request whose prefill it has waited for."""
    leaders: int = 0
    held_for: int | None = None
    """Why it was held back in the queue, if it was."""
    held_since: float = 0
    held_seconds: float = 0
    is_in_line: bool = False
    counted_loss: int | None = None
    """How many of its tokens have been taken as evidence of thrashing, once it has been counted."""


def notes_of(req: Req) -> RequestNotes:
    # Kept on the request, since nothing tells us when one is dropped from the queue.
    notes = getattr(req, _ATTRIBUTE, None)
    if notes is None:
        setattr(req, _ATTRIBUTE, notes := RequestNotes())
    return notes


def attempt_of(req: Req) -> Attempt:
    notes = notes_of(req)
    if notes.attempt is None:
        notes.attempt = Attempt(req.priority or 0)
    return notes.attempt
