"""scripts/agents_trace.py, on made-up conversations."""

import gzip
import json
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from unified_cache.traces.reader import read_trace

register_cpu_ci(est_time=2, suite="unit")


def turn(seconds, length, ids=None):
    ids = range(length // 64) if ids is None else ids
    return {"t": seconds, "type": "n", "in": length, "out": 7, "hash_ids": list(ids)}


def conversation(*requests, block_size=64):
    return json.dumps({"block_size": block_size, "requests": requests})


@pytest.fixture
def output(tmp_path):
    return tmp_path / "agents.jsonl.gz"


@pytest.fixture
def run(tmp_path, output, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from agents_trace import main

    def run(texts, *flags):
        for number, text in enumerate(texts):
            (tmp_path / f"trace_{number:04}.json").write_text(text)
        words = [tmp_path, output, "--files", len(texts), *flags]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    return run


@pytest.fixture
def build(run, output):
    def build(texts, *flags):
        assert run(texts, *flags).exit_code == 0
        return [json.loads(line) for line in gzip.decompress(output.read_bytes()).splitlines()]

    return build


def test_sub_agents_are_left_out_and_long_pauses_are_shortened(build):
    helper = {"t": 20, "type": "subagent", "requests": [turn(0, 999)]}
    rows = build([conversation(turn(0, 600), turn(9, 700), helper, turn(5000, 800))])
    start = rows[0]["timestamp"]
    assert [(row["timestamp"] - start, row["input_length"]) for row in rows] == [
        (0, 600),
        (9_000, 700),
        (309_000, 800),
    ]
    assert {row["output_length"] for row in rows} == {7}


def test_a_block_is_shared_only_if_it_is_whole_and_so_is_all_before_it(build, output):
    edited = [99, *range(1, 16)]
    turns = turn(0, 600), turn(1, 600), turn(2, 1024), turn(3, 1100), turn(4, 1024, edited)
    rows = build([conversation(*turns)])
    assert [row["hash_ids"] for row in rows] == [[0, 1], [0, 2], [0, 3], [0, 3, 4], [5, 6]]
    assert read_trace(output).block_size == 512


def test_conversations_share_nothing_and_start_within_fifty_minutes(build):
    rows = build([conversation(turn(0, 512))] * 40)
    assert [row["hash_ids"] for row in rows] == [[number] for number in range(40)]
    times = [row["timestamp"] for row in rows]
    assert times == sorted(times)
    assert 0 <= times[0] < 600_000 < 2_400_000 < times[-1] <= 3_000_000


def test_the_options(build):
    texts = [conversation(turn(0, 512 * size), turn(1, 512 * size)) for size in (1, 2, 3)]
    rows = build(texts)
    assert build(texts) == rows != build(texts, "--seed", 1)
    assert build(texts, "--requests", 3) == rows[:3]
    assert {row["input_length"] for row in build(texts, "--files", 2)} == {512, 1024}


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("{", [], "trace_0000.json is no WEKA conversation"),
        ('{"block_size": 64}', [], "'requests'"),
        (conversation(block_size=16), [], "block_size is 16"),
        (conversation(turn(0, 640, [1])), [], "640 tokens has only 1 hash_ids"),
        (conversation(), ["--files", 2], "has 1 trace_*.json files, not 2"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(run, output, text, flags, cause):
    result = run([text], *flags)
    assert (result.exit_code, output.exists()) == (2, False)
    assert cause in result.output


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
