"""The start of a trace that can be replayed some twenty times in a few minutes."""

import copy
from bisect import bisect_right
from itertools import accumulate

from unified_cache.replay.settings import Settings
from unified_cache.traces.trace import Record
from unified_cache.traces.workload import Workload

MOST_REQUESTS = 10_000
# Work is counted in microseconds of a typical core, but never measured: the same input must give
# the same plan on every machine.
_MOST_WORK = 50e6
_PER_REQUEST, _PER_CHUNK, _PER_PROMPT_TOKEN, _PER_OUTPUT_TOKEN = 2000, 900, 0.05, 4


def excerpt(workload: Workload, serving: Settings) -> Workload:
    def work(record: Record) -> float:
        per_token = _PER_PROMPT_TOKEN + _PER_CHUNK / serving.chunk
        decoding = record.output_length * _PER_OUTPUT_TOKEN
        return _PER_REQUEST + record.input_length * per_token + decoding

    totals = list(accumulate(map(work, workload.records[:MOST_REQUESTS])))
    start = copy.copy(workload)  # a request's tokens depend only on the requests before it
    start.records = workload.records[: max(1, bisect_right(totals, _MOST_WORK))]
    return start
