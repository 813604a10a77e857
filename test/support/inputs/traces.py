"""Small traces in Mooncake's format."""

import json

from unified_cache.traces.workload import Workload


def row(input_length, output_length, hash_ids):
    return {"input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}


def conversations(count, turns):
    """They take turns. Each prompt is 1,024 tokens longer than the one before: 1,300 at first."""
    for turn in range(turns):
        for first in range(0, 1000 * count, 1000):
            whole = list(range(first, first + 2 * turn + 2))
            yield row(1300 + 1024 * turn, 300, [*whole, -1 - first - turn])


def long_prompts():
    """They share nothing, and two of them can fill a small memory."""
    for first, blocks in enumerate([20, 30, 9, 25, 31, 17] * 2):
        yield row(512 * blocks, 64, list(range(100 * first, 100 * first + blocks)))


def write_trace(folder, rows, name="trace.jsonl"):
    (folder / name).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return folder / name


def as_played(trace):
    """Everything that a replay takes from a trace."""
    return trace.block_size, list(Workload(trace, "output"))
