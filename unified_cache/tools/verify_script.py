"""The conversations that `verify` plays, sized so that they cross a server's boundaries."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from unified_cache.tools.conversations import Turn, write_text

__all__ = ["Limits", "Sizes", "choose_sizes", "write_script"]

_LEAST_STEP = 64  # a shorter reply's KL is mostly chance
_LEAST_CUT_STEP = 8
_TURN_STEPS = 2.5  # a message and a reply are each at most 1.25 steps
_DEEPEST_TURNS = 3
_TURNS_IN_POOL = 8  # those in flight, and the ones that they resume from
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class Limits:
    """What a server says of itself."""

    page_size: int
    chunked_prefill_size: int
    """0 if prefills are not chunked."""
    mamba_track_interval: int
    max_total_num_tokens: int
    max_req_input_len: int
    dp_ranks: int

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Self:
        return cls(
            max_total_num_tokens=int(info["max_total_num_tokens"]),
            max_req_input_len=int(info["max_req_input_len"]),
            page_size=max(int(info["page_size"] or 1), 1),
            chunked_prefill_size=max(int(info.get("chunked_prefill_size") or 0), 0),
            mamba_track_interval=max(int(info.get("mamba_track_interval") or 1), 1),
            dp_ranks=int(info.get("dp_size") or 1) * int(info.get("attn_dp_size") or 1),
        )


@dataclass(frozen=True)
class Sizes:
    shared_prompt: int
    step: int
    """Every message and every reply is a little longer than this."""
    not_crossed: list[str]
    """The boundaries that the server has no room to cross."""


def choose_sizes(limits: Limits, window: int) -> Sizes:
    """Make a reply pass a point where decoding saves a state, and a prompt a chunk and a window."""
    grid = math.lcm(limits.page_size, limits.mamba_track_interval)
    longest = limits.max_req_input_len - limits.page_size - _SPARE_TOKENS
    pool = limits.max_total_num_tokens

    # The turns may take two thirds of the room. The shared prompt gets what they leave.
    turn_room = min(longest / _DEEPEST_TURNS, pool / _TURNS_IN_POOL) * 2 / 3
    step = min(max(grid, _LEAST_STEP), int(turn_room / _TURN_STEPS))
    if step < _LEAST_CUT_STEP:
        raise ValueError(
            f"The server is too small for a conversation: it has {pool} KV tokens and takes "
            f"prompts of {limits.max_req_input_len}. Raise --max-total-tokens or --context-length."
        )
    turn = math.ceil(step * _TURN_STEPS)
    room = min(longest - _DEEPEST_TURNS * turn, pool - _TURNS_IN_POOL * turn)
    # The odd token keeps the fork off the boundaries.
    prompt = min(max(limits.chunked_prefill_size, window) + step + 1, room)

    boundaries = [
        ("a page", limits.page_size, step),
        ("a mamba tracking interval", grid if limits.mamba_track_interval > 1 else 0, step),
        ("a prefill chunk", limits.chunked_prefill_size, prompt),
        ("a window", window, prompt),
    ]
    missed = [f"{name} of {size:,} tokens" for name, size, length in boundaries if size > length]
    return Sizes(prompt, step, missed)


def write_script(sizes: Sizes, seed: int) -> list[tuple[str, Turn]]:
    """Return each request, with a name for the way that it meets the cache."""
    rng = random.Random(seed)
    script: list[tuple[str, Turn]] = []

    def length() -> int:
        return rng.randint(sizes.step + 1, sizes.step + sizes.step // 4)

    def add(
        kind: str,
        parent: int | None = None,
        opening: tuple[int, ...] = (),
        after: int | None = None,
    ) -> int:
        script.append((kind, Turn(parent, opening + write_text(rng, length()), length(), after)))
        return len(script) - 1

    shared = write_text(rng, sizes.shared_prompt)
    openings = [add("long opening", opening=shared), add("short opening")]
    seconds = [add("follow-up", parent) for parent in openings]
    for parent in seconds:
        add("follow-up", parent)
    for parent, second in zip(openings, seconds, strict=True):
        add("edited message", parent, after=second)
    # A hybrid model may have nowhere to resume at a fork until one request has passed it.
    first_fork = add("shared prompt", opening=shared, after=openings[0])
    add("short opening")
    second_fork = add("shared prompt", opening=shared, after=first_fork)
    last = add("short opening")
    add("follow-up", second_fork)
    script.append(("repeated prompt", Turn(None, script[last][1].tokens, length(), after=last)))
    return script
