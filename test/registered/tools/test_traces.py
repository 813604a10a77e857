"""Reading traces, and the tokens that stand for them."""

import gzip
import json
import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.traces import conversations, row, write_trace
from unified_cache.traces import files
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import Trace, TraceError
from unified_cache.traces.workload import STITCHES, Workload

register_cpu_ci(est_time=3, suite="unit")

GOOD = json.dumps(row(600, 5, [7, 8])).encode()


def in_common(one, other):
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def shared(tmp_path, rows, stitch):
    """How much of the last prompt is in each earlier request's prompt and output."""
    *earlier, (last, _) = Workload(read_trace(write_trace(tmp_path, rows), block_size=10), stitch)
    return [in_common(prompt + output, last) for prompt, output in earlier]


@pytest.mark.parametrize(
    "encode",
    [
        gzip.compress,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n\r\n"),
        lambda text: text.replace(b"{", b'{"model": "x", ').rstrip(),
    ],
)
def test_other_forms_give_the_same_tokens(tmp_path, encode):
    clean, other = write_trace(tmp_path, conversations(3, 3)), tmp_path / "other"
    other.write_bytes(encode(clean.read_bytes()))
    assert list(Workload(read_trace(other))) == list(Workload(read_trace(clean)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:20], "not JSON"),
        (b"\xff\xfe", "not UTF-8"),
        (b"[" * 100_000, "nesting too deep"),
        (b"[1]", r"expected a JSON object, found \[1\]"),
        (b'{"input_length": 1, "output_length": 1}', "hash_ids is missing"),
        (GOOD.replace(b"600", b"0"), "input_length must be a whole number from 1"),
        (GOOD.replace(b"600", b"true"), "input_length must be .*, not true"),
        (GOOD.replace(b": 5", b": 99999999999"), "output_length must be"),
        (GOOD.replace(b"8]", b"null]"), "hash_ids must be a list of whole numbers"),
        (GOOD.replace(b"600", b"6000"), "12 blocks of 512, but hash_ids has 2.*--block-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    (path := tmp_path / "bad.jsonl").write_bytes(GOOD + b"\n\n" + line)
    with pytest.raises(TraceError, match=f"bad.jsonl, line 3: .*{cause}"):
        read_trace(path)
    assert len(read_trace(path, limit=1)) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n", "no request"),
        (gzip.compress(GOOD)[:-9], "cut short"),
        (b" " * 1001, "line is longer"),
    ],
    ids=["missing", "empty", "cut", "long"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(files, "LONGEST_LINE", 1000)
    if content:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(TraceError, match=f"bad.*: .*{cause}"):
        read_trace(tmp_path / "bad")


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
