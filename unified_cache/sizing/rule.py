"""How much of a fixed memory the window and state pools should get.

They get what the running requests need, or a share for cached resume points if that is more, and
FULL KV gets the rest. The share depends on how far apart resume points are assumed to be. If a
point's window and state (its snapshot) take as much as 2,048 tokens of KV, that is 16,384 tokens,
so snapshots would get a ninth of the memory. They get a little more than that, since a FULL pool
that is a tenth too small costs a point or two, but too small a window pool can cost every hit.
"""

from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

DEFAULT_RUNNING_REQUESTS = 128
"""Long running requests to leave room for, if the operator has named no number."""
# Resume points lie anywhere from a snapshot's worth of KV to a whole context apart, and a server
# cannot know where. The pools are sized for the geometric mean of the two.
_LONG_CONTEXT = 1 << 17
_LEAST_SHARE = 0.15
_TABLE_SHARE = 64
"""The request table may take one part in this many of the memory."""


class Sizes(NamedTuple):
    """A number for each pool, or 0 if the model lacks it."""

    tokens: int
    window_tokens: int = 0
    states: int = 0

    def bytes_at(self, slot_bytes: "Sizes") -> int:
        return sum(size * cost for size, cost in zip(self, slot_bytes, strict=True))

    def __str__(self) -> str:
        parts = zip(self, ("FULL tokens", "SWA tokens", "states"), strict=True)
        return ", ".join(f"{size:,} {name}" for size, name in parts if size)


class ServerPools(NamedTuple):
    sizes: Sizes
    rows: int
    """The most requests that the server runs at once."""
    room: int
    """How many of those can be longer than the window."""
    is_shared: bool = False
    """Whether they share one memory. The sizes are then only how it is counted."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model's slots cost, and how many of them running requests hold."""

    slot_bytes: Sizes
    context: int
    window: int = 0
    usual_window_tokens: int = 0
    """Per decoding request. It frees what it has passed only now and then."""
    most_window_tokens: int = 0
    prefill_tokens: int = 0
    """Of the chunks in flight, all of which take window slots."""
    states_per_request: int = 0

    def window_tokens_for(self, requests: int) -> int:
        """Enough for their usual windows and a prefill, or for their largest windows alone."""
        usual = requests * self.usual_window_tokens + self.prefill_tokens
        return max(usual, requests * self.most_window_tokens)

    def requests_in(self, window_tokens: int) -> int:
        """How many can run that are longer than the window. One always can, chunk by chunk."""
        usual = (window_tokens - self.prefill_tokens) // self.usual_window_tokens
        return max(1, min(usual, window_tokens // self.most_window_tokens))

    def pools(self, sizes: Sizes, rows: int) -> ServerPools:
        room = self.requests_in(sizes.window_tokens) if sizes.window_tokens else rows
        return ServerPools(sizes, rows, min(room, rows))

    def requests_for(self, sizes: Sizes) -> float:
        """How many can run, going by the window and state pools."""
        by_windows = self.requests_in(sizes.window_tokens) if sizes.window_tokens else inf
        return min(by_windows, sizes.states // self.states_per_request if sizes.states else inf)


def wanted_sizes(needs: Needs, stock: ServerPools, limit: int | None) -> Sizes:
    """The same memory as `stock`, divided anew. `limit` is the operator's running requests.

    A pool gets more than in `stock` only to reach that limit.
    """
    cost, memory = needs.slot_bytes, stock.sizes.bytes_at(needs.slot_bytes)
    floor = _floor(needs, stock.sizes, limit, stock.rows)
    snapshot = Sizes(0, needs.window, 1).bytes_at(cost)
    share = max(1 / (1 + sqrt(_LONG_CONTEXT * cost.tokens / snapshot)), _LEAST_SHARE)
    # An operator's limit is expected to be reached, so the cache's share comes on top of it. The
    # default is reached only in a rush, so at other times those slots serve the cache.
    taken = floor if limit else Sizes(0)
    points = max(memory - taken.bytes_at(cost), 0) * share / snapshot
    window_tokens = int(taken.window_tokens + points * needs.window)
    snapshots = Sizes(
        0,
        max(floor.window_tokens, min(window_tokens, stock.sizes.window_tokens)),
        max(floor.states, min(int(taken.states + points), stock.sizes.states)),
    )
    return snapshots._replace(tokens=(memory - snapshots.bytes_at(cost)) // cost.tokens)


def affordable_rows(memory: int, row_bytes: int) -> int:
    """How many rows SGLang's request table may have, where its bytes come out of the pools."""
    return max(DEFAULT_RUNNING_REQUESTS, memory // (_TABLE_SHARE * row_bytes))


def _floor(needs: Needs, stock: Sizes, limit: int | None, stock_rows: int) -> Sizes:
    """What the running requests need. A pool stays at stock's size if FULL cannot pay for more.
    FULL keeps half of what stock gives it, and room for the longest request.
    """
    cost, requests = needs.slot_bytes, limit or DEFAULT_RUNNING_REQUESTS
    kept = max(stock.tokens // 2, min(stock.tokens, needs.context)) if limit else stock.tokens
    spare = (stock.tokens - kept) * cost.tokens
    # A request takes its states however short it is, so fewer would cost a crowd its batch.
    states = (limit or max(requests, stock_rows)) * needs.states_per_request
    if (states - stock.states) * cost.states > spare:
        states = stock.states
        requests = min(requests, states // needs.states_per_request)
    spare -= max(states - stock.states, 0) * cost.states
    # A second request's window leaves room to load a hit from the host beside a running one.
    window_tokens = needs.window_tokens_for(max(requests, 2))
    if (window_tokens - stock.window_tokens) * cost.window_tokens > spare:
        window_tokens = stock.window_tokens
    return Sizes(0, window_tokens, states)
