"""The start of a trace that can be replayed some twenty times in a few minutes."""

from bisect import bisect_right
from itertools import accumulate

from unified_cache.traces.trace import Record
from unified_cache.traces.workload import Workload

MOST_REQUESTS = 10_000
# Work is counted in microseconds of a typical core, but never measured: the same input must give
# the same plan on every machine.
_MOST_WORK = 50e6
_PER_REQUEST, _PER_CHUNK, _PER_PROMPT_TOKEN, _PER_OUTPUT_TOKEN = 2000, 900, 0.05, 4


def excerpt(workload: Workload, chunk: int) -> Workload:
    def work(record: Record) -> float:
        per_token = _PER_PROMPT_TOKEN + _PER_CHUNK / chunk
        decoding = record.output_length * _PER_OUTPUT_TOKEN
        return _PER_REQUEST + record.input_length * per_token + decoding

    totals = list(accumulate(map(work, workload.records[:MOST_REQUESTS])))
    return workload.only(range(max(1, bisect_right(totals, _MOST_WORK))))
