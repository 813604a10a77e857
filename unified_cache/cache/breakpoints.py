"""Ends a prefill's chunk at a breakpoint, so that a model with states can take a checkpoint there.

A chunk gives one state. Say a prompt of 9,000 tokens has breakpoints at 3,000 and 8,990, states can
be every 64 tokens, and a chunk holds 16,384. The first chunk is cut at 2,944, which ends its batch.
The rest is one chunk, whose state is tracked at 8,960 in place of the prompt's end.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from unified_cache.cache.hints import Hints
from unified_cache.cache.setup import Setup
from unified_cache.core.tree.node import Node
from unified_cache.engine.objects import Adder
from unified_cache.engine.request import Req

T = TypeVar("T")


def near_end(setup: Setup) -> int:
    """A state this close to a prompt's end stands in for the end's own, which saves a batch."""
    return 2 * setup.state_grid if setup.tracks_states else 0


class Cuts:
    def __init__(self, *, hints: Hints, setup: Setup) -> None:
        self.alignment = 1
        """SGLang ends a chunk only at a multiple of this, as under deterministic inference."""
        self._hints = hints
        self._step = setup.state_grid
        self._near_end = near_end(setup)
        self._bigram = setup.pools.bigram
        self._replays_window = setup.replays_window

    @contextmanager
    def next_chunk(self, adder: Adder, req: Req, start: int, may_chunk: bool) -> Iterator[None]:
        """Lower the batch's budget of tokens while the request is being added."""
        budget, step = adder.rem_chunk_tokens, self._step
        can_cut = may_chunk and budget is not None and self._can_cut(req)
        if not (stop := self._stop(req, start, can_cut)) or budget < step:
            yield
            return
        adder.rem_chunk_tokens = cut = min(stop - start, budget - budget % step)
        yield
        # SGLang follows one unfinished prefill at a time, so no other may start after this one.
        if req not in adder.can_run_list[-1:] or req.extend_end >= req.seqlen:
            adder.rem_chunk_tokens += budget - cut

    def _can_cut(self, req: Req) -> bool:
        """SGLang would refuse the other cuts in every round."""
        is_causal = getattr(req, "bidir_prefix_len", -1) < 0
        return is_causal and not (self._step % self.alignment or self._replays_window)

    def _stop(self, req: Req, start: int, can_cut: bool) -> int:
        """Where the chunk should end at the latest. 0 if it is enough to track a state in it."""
        step = self._step
        lengths = (tokens - self._bigram - start for tokens in self._hints.read(req).breakpoints)
        stops = [start + length - length % step for length in lengths if length >= step]
        if not stops:
            return 0
        stop, near = stops[0], req.seqlen - self._near_end
        is_at_end = stop == stops[-1] >= near
        tracked = req.mamba_branching_seqlen or 0  # a fork, or the prompt's margin
        if start < tracked < (near if is_at_end else stop) and not (tracked - start) % step:
            if can_cut:
                return tracked
        elif can_cut and not is_at_end:
            return stop
        req.mamba_branching_seqlen = stop
        return 0


def _cuts_of(adder: Adder, req: Req) -> Cuts | None:
    """None for another cache, a model without states, and a streaming session's turn."""
    cuts: Cuts | None = getattr(adder.tree_cache, "cuts", None)
    return cuts if isinstance(req.last_node, Node) else None


def first_chunk(
    add: Callable[..., T],
    adder: Adder,
    req: Req,
    has_chunked_req: bool,
    truncation_align_size: int | None,
) -> T:
    """Around `add_one_req`."""
    if req.kv_hints is None or (cuts := _cuts_of(adder, req)) is None:
        return add(adder, req, has_chunked_req, truncation_align_size)
    cuts.alignment = truncation_align_size or 1
    may_chunk = not has_chunked_req and adder.new_chunked_req is None
    with cuts.next_chunk(adder, req, req.prefix_len + req.host_hit_length, may_chunk):
        return add(adder, req, has_chunked_req, truncation_align_size)


def later_chunk(add: Callable[..., T], adder: Adder, req: Req, *more: object) -> T:
    """Around `add_chunked_req`."""
    if req.kv_hints is None or (cuts := _cuts_of(adder, req)) is None:
        return add(adder, req, *more)
    with cuts.next_chunk(adder, req, req.prefix_len, True):
        return add(adder, req, *more)
