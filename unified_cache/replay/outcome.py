"""What a replay yields, and what can be told without one. Importing this does not import SGLang."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unified_cache.replay.settings import Settings
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "longest": 100}


class StoppedError(ValueError):
    """A server would have stopped here, as when it runs out of memory."""


@dataclass(frozen=True)
class Timing:
    """What a replay on a simulated clock adds. It covers the `seconds` after the warm-up."""

    seconds: float
    replies: int
    output_tokens: int
    first_tokens: Sequence[float]
    """Each request's time to first token. One that still waits at the end has its wait so far."""

    @property
    def requests_per_second(self) -> float:
        return self.replies / self.seconds

    def ttft(self, percentile: float) -> float:
        times = sorted(self.first_tokens)
        return times[max(math.ceil(len(times) * percentile / 100) - 1, 0)]

    def as_json(self) -> dict[str, object]:
        return {
            "simulated_seconds": round(self.seconds, 3),
            "requests": self.replies,
            "requests_per_second": round(self.requests_per_second, 4),
            "output_tokens_per_second": round(self.output_tokens / self.seconds, 1),
            "ttft_seconds": {name: round(self.ttft(at), 3) for name, at in PERCENTILES.items()},
        }


@dataclass(frozen=True)
class Outcome:
    """The requests after the warm-up, in the trace's order."""

    prompts: Sequence[int]
    hits: Sequence[int]
    cache_seconds: float | None = None
    """CPU time inside the cache. None if it was not timed."""
    misses: Mapping[str, int] | None = None
    """The `computed` tokens, by why they missed. None for stock's cache, and in a `part`."""
    mean_running: float | None = None
    """Requests per decode step, the warm-up included. None in a `ceiling` or a `part`."""
    storage: Mapping[str, int] | None = None
    """The tokens that came from a modelled store, and the bytes moved, the warm-up included."""
    most_running: int | None = None
    """The most requests that ran at once. None where `mean_running` is."""
    timing: Timing | None = None
    ceiling_hits: int | None = None
    """With `timing`: what a cache that never evicts would hit of the requests that were played."""

    @property
    def hit_rate(self) -> float:
        return sum(self.hits) / sum(self.prompts)

    @property
    def computed(self) -> int:
        """Prompt tokens that were not hits."""
        return sum(self.prompts) - sum(self.hits)

    def part(self, start: int, stop: int) -> "Outcome":
        return Outcome(self.prompts[start:stop], self.hits[start:stop])


def ceiling(workload: Workload, page: int, warmup: int = 0) -> Outcome:
    """The hits of a cache that never evicts, which no cache can beat."""
    prompts = [record.input_length for record in workload.records[warmup:]]
    return Outcome(prompts, workload.ceilings(page)[warmup:])


def check_playable(workload: Workload, settings: Settings, warmup: int) -> None:
    """Refuse at once what would otherwise fail minutes into a replay."""
    if not 0 <= warmup < len(workload):
        raise ValueError(
            f"the warm-up is {warmup:,} of {len(workload):,} requests. Leave some to count."
        )
    per_request = settings.states_per_request
    if settings.has_state and settings.states < per_request * settings.max_running:
        raise ValueError(
            f"SGLang needs {per_request} states for each running request, and"
            f" {settings.states} are too few for {settings.max_running}."
            " Give more states, or lower the concurrency."
        )
    # A replay holds no KV, but SGLang's pools spend at least these bytes on each slot's tables.
    needed = settings.most_tokens * (20 if settings.has_window or settings.shared else 4)
    needed += 4 * settings.window_tokens * settings.has_window + 64 * settings.states
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(
            f"a replay of {settings.describe_pools()} needs over {needed >> 30:,} GiB, which is"
            " more than this machine has. Give the pools of one GPU."
        )
    longest = max(workload.records, key=lambda record: record.input_length + record.output_length)
    if longest.input_length + longest.output_length > settings.most_tokens:
        raise TraceError(
            longest.place,
            f"the longest request, of {longest.input_length:,} + {longest.output_length:,} tokens,"
            f" does not fit in {settings.most_tokens:,} FULL tokens. Make that pool larger.",
        )
