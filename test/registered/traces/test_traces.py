"""The tokens that stand for a trace."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs.traces import row, write_trace
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import Trace
from unified_cache.traces.workload import STITCHES, Workload

register_cpu_ci(est_time=3, suite="unit")


def in_common(one, other):
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def shared(tmp_path, rows, stitch):
    """How much of the last prompt is in each earlier request's prompt and output."""
    *earlier, (last, _) = Workload(read_trace(write_trace(tmp_path, rows), block_size=10), stitch)
    return [in_common(prompt + output, last) for prompt, output in earlier]


@pytest.mark.parametrize(("stitch", "length"), [("none", 20), ("prompt", 25), ("output", 33)])
def test_what_a_follow_up_shares(tmp_path, stitch, length):
    assert shared(tmp_path, [row(25, 8, [1, 2, 3]), row(38, 1, [1, 2, 4, 5])], stitch) == [length]


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [
        ([row(25, 8, [1, 2, 3]), row(32, 1, [1, 2, 4, 5])], [20]),
        ([row(15, 2, [1, 2]), row(30, 1, [1, 3, 4])], [10]),
        ([row(25, 2, [1, 2, 3]), row(40, 1, [1, 2, 4, 5]), row(40, 1, [1, 2, 6, 7])], [20, 20]),
        ([row(25, 8, [1, 2, 3]), row(25, 1, [1, 2, 3])], [25]),
        ([row(20, 8, [1, 2]), row(20, 1, [3, 2])], [0]),
        ([row(25, 8, [1, 2]), row(25, 1, [1, 2])], [20]),
    ],
    ids=["too short", "system prompt", "second", "repeat", "another prefix", "tail without id"],
)
def test_what_is_no_follow_up(tmp_path, rows, lengths):
    assert shared(tmp_path, rows, "output") == lengths


@pytest.mark.parametrize("stitch", STITCHES)
@pytest.mark.parametrize("page", [1, 4])
def test_the_ceiling_is_the_longest_prefix_computed_before(tmp_path, stitch, page):
    rng, rows = random.Random(0), []
    for _ in range(150):
        length = rng.randint(1, 60)
        rows.append(row(length, rng.randint(0, 6), rng.choices([0, 1, 2], k=-(-length // 10))))
    workload = Workload(read_trace(write_trace(tmp_path, rows), block_size=10), stitch)
    texts, expected = [], []
    for (prompt, output), request in zip(workload, rows, strict=True):
        assert len(prompt) == request["input_length"]
        known = max((in_common(text, prompt[:-1]) for text in texts), default=0)
        expected.append(known // page * page)
        texts.append(prompt + output[:-1])
    assert workload.ceilings(page) == expected


def test_joined_traces_share_blocks_only_within_a_scope(tmp_path):
    part, whole = read_trace(write_trace(tmp_path, [row(1024, 1, [1, 2])])), Trace()
    for scope in "aba":
        whole.extend(part, part.records, scope)
    assert whole.distinct_blocks == 4
    assert Workload(whole).ceilings(1) == [0, 0, 1023]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
