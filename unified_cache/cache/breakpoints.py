"""Ends a prefill's chunk at a breakpoint, so that a model with states can take a checkpoint there.

A chunk gives one state. Say a prompt of 9,000 tokens has breakpoints at 3,000 and 8,990, states can
be every 64 tokens, and a chunk holds 16,384. The first chunk is cut at 2,944. The rest is one
chunk, whose state is tracked at 8,960 in place of the prompt's end. SGLang follows one unfinished
prefill at a time, so a batch has one cut, and only requests that fit whole may follow it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from sys import modules
from typing import TypeVar, cast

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
        adder.rem_chunk_tokens += budget - cut

    def is_due(self, req: Req, start: int) -> bool:
        """Whether the request has a breakpoint ahead that its end's state will not do for."""
        stops = self._stops(req, start)
        return bool(stops) and req.seqlen - stops[0] >= self._step and self._can_cut(req)

    def _can_cut(self, req: Req) -> bool:
        """SGLang would refuse the other cuts in every round."""
        is_causal = getattr(req, "bidir_prefix_len", -1) < 0
        return is_causal and not (self._step % self.alignment or self._replays_window)

    def _stops(self, req: Req, start: int) -> list[int]:
        step = self._step
        lengths = (tokens - self._bigram - start for tokens in self._hints.read(req).breakpoints)
        return [start + length - length % step for length in lengths if length >= step]

    def _stop(self, req: Req, start: int, can_cut: bool) -> int:
        """Where the chunk should end at the latest. 0 if it is enough to track a state in it."""
        step = self._step
        if not (stops := self._stops(req, start)):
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
    """None without hints, for another cache, without states, and for a streaming session's turn."""
    if req.kv_hints is None or not isinstance(req.last_node, Node):
        return None
    cuts: Cuts | None = getattr(adder.tree_cache, "cuts", None)
    return cuts


def first_chunk(
    add: Callable[..., Enum],
    adder: Adder,
    req: Req,
    has_chunked_req: bool,
    truncation_align_size: int | None,
) -> Enum:
    """Around `add_one_req`."""
    if (cuts := _cuts_of(adder, req)) is None:
        return add(adder, req, has_chunked_req, truncation_align_size)
    results, start = modules[add.__module__].AddReqResult, req.prefix_len + req.host_hit_length
    cuts.alignment = truncation_align_size or 1
    may_chunk = not has_chunked_req and adder.new_chunked_req is None
    # A limit keeps room for short requests, which would wait for all chunks of a long one.
    if not may_chunk and adder.chunked_req_limit is None and cuts.is_due(req, start):
        return cast(Enum, results.OTHER)
    with cuts.next_chunk(adder, req, start, may_chunk):
        verdict = add(adder, req, has_chunked_req, truncation_align_size)
    is_added = req in adder.can_run_list[-1:]
    return adder.budget_state() if is_added and verdict is results.OTHER else verdict


def later_chunk(add: Callable[..., T], adder: Adder, req: Req, *more: object) -> T:
    """Around `add_chunked_req`."""
    if (cuts := _cuts_of(adder, req)) is None:
        return add(adder, req, *more)
    with cuts.next_chunk(adder, req, req.prefix_len, True):
        return add(adder, req, *more)
