"""Which requests of a trace are played, and how many at once. This does not import SGLang."""

from bisect import bisect_right
from itertools import accumulate

from unified_cache.replay.settings import Settings
from unified_cache.traces.trace import Record
from unified_cache.traces.workload import Workload

MOST_REQUESTS = 10_000
# An excerpt's work is estimated, in microseconds of a typical core. It is never measured, since
# the same input must give the same plan on every machine.
_MOST_WORK = 50e6
_PER_REQUEST, _PER_CHUNK, _PER_PROMPT_TOKEN, _PER_OUTPUT_TOKEN = 2000, 900, 0.05, 4


def _is_recording(workload: Workload) -> bool:
    return all(record.recorded for record in workload.records)


def usual_concurrency(workload: Workload) -> int:
    """The most that the server ran at once, if a server recorded the trace."""
    times = [record.recorded for record in workload.records if record.recorded]
    changes = sorted(change for each in times for change in ((each.start, 1), (each.end, -1)))
    return max(1, *accumulate(step for _, step in changes)) if times else Settings.max_running


def one_replica(
    workload: Workload, concurrency: int, replicas: int
) -> tuple[Workload, int, list[str]]:
    """The requests and the concurrency that one replica of a server sees, and notes."""
    if replicas == 1:
        return workload, concurrency, []
    played = f"one of the {replicas} replicas is played"
    if _is_recording(workload):
        return workload, concurrency, [f"{played}, with all of the recording: each makes its own."]
    note = (
        f"{played}, with its share of the requests. That assumes a cache-aware router, which keeps"
        " a conversation on one replica; SGLang's own round robin hits less."
    )
    return workload.only(_first_share(workload, replicas)), -(-concurrency // replicas), [note]


def _first_share(workload: Workload, replicas: int) -> list[int]:
    """The numbers of the requests that a cache-aware router would send to the first replica.

    A conversation begins on the replica with the fewest requests so far, and stays there. With
    two replicas, the turns A1 B1 A2 C1 B2 go to 0 1 0 1 1, and the result is [0, 2].
    """
    firsts = {place: places[0] for places in workload.conversations() for place in places}
    homes: list[int] = []
    loads = [0] * replicas
    for place, first in sorted(firsts.items()):
        homes.append(loads.index(min(loads)) if place == first else homes[first])
        loads[homes[-1]] += 1
    return [number for number, home in enumerate(homes) if not home]


def excerpt(workload: Workload, chunk: int) -> Workload:
    """The start of a trace, short enough for a plan to replay some twenty times in minutes."""

    def work(record: Record) -> float:
        per_token = _PER_PROMPT_TOKEN + _PER_CHUNK / chunk
        decoding = record.output_length * _PER_OUTPUT_TOKEN
        return _PER_REQUEST + record.input_length * per_token + decoding

    totals = list(accumulate(map(work, workload.records[:MOST_REQUESTS])))
    return workload.only(range(max(1, bisect_right(totals, _MOST_WORK))))
