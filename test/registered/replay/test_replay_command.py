"""`unified-cache replay` and the benchmark built on it, on small traces."""

import gzip
import json
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_CHECKPOINT_LEVELS
from support.commands import ROOT
from support.inputs.traces import conversations, write_trace
from unified_cache.replay.playback import play
from unified_cache.replay.settings import SHAPES, Settings
from unified_cache.tools.cli import main
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=25, suite="unit")

SMALL = ("--tokens", "65536", "--concurrency", "1")


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path, conversations(4, 3))


def replay(trace, *flags):
    return CliRunner().invoke(main, ["replay", str(trace), *SMALL, *flags], catch_exceptions=False)


def report(trace, *flags):
    result = replay(trace, "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_a_store_gives_back_what_small_pools_lose(tmp_path):
    trace = write_trace(tmp_path, conversations(12, 3))
    flags = "--shape", "full", "--tokens", "4096", "--storage", "unlimited"
    found = report(trace, *flags)
    hits = {name: cache["hit_tokens"] for name, cache in found["caches"].items()}
    assert hits["unified-cache+storage"] == found["ceiling"]["hit_tokens"] > hits["unified-cache"]
    assert "From storage: " in replay(trace, *flags).stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--storage 1TiB", "needs a model's bytes"),
        ("--storage much", "'unlimited'"),
        ("--storage unlimited --only stock", "for this cache only"),
    ],
)
def test_a_store_that_cannot_be_played(trace, flags, cause):
    result = replay(trace, *flags.split())
    assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("stitch", "hits"), [("none", 1024 + 2048), ("prompt", 1280 + 2304), ("output", 1536 + 2560)]
)
def test_with_ample_memory_both_caches_reach_the_ceiling(trace, stitch, hits):
    found = report(trace, "--shape", "full", "--stitch", stitch)
    prompts = 4 * (1300 + 2324 + 3348)
    assert (found["format_version"], found["trace"]["prompt_tokens"]) == (1, prompts)
    assert found["ceiling"] == {"hit_rate": 4 * hits / prompts, "hit_tokens": 4 * hits}
    assert list(found["caches"]) == ["unified-cache", "stock"]
    for cache in found["caches"].values():
        assert (cache["hit_tokens"], cache["recomputed_tokens"]) == (4 * hits, 0)
        assert cache["computed_tokens"] == prompts - 4 * hits


def test_what_was_evicted_counts_as_recomputed(trace):
    flags = "--shape", "full", "--tokens", "4096", "--only", "stock", "--warmup", "8"
    found = report(trace, *flags, "--requests", "10")
    assert (found["trace"]["requests"], list(found["caches"])) == (2, ["stock"])
    assert found["caches"]["stock"]["recomputed_tokens"] == 2 * 2304


def test_the_table(trace):
    result = replay(trace, "--shape", "swa", "--policy", "frequency", "--stock-policy", "slru")
    rows = [line.split()[:3] for line in result.stdout.splitlines()[-3:]]
    assert rows == [
        ["unified-cache", "frequency", "51.4%"],
        ["stock", "slru", "51.4%"],
        ["ceiling", "51.4%", "0"],
    ]
    assert "Replaying stock: 12/12" in result.stderr


@pytest.mark.parametrize("shape", SHAPES)
def test_timing_changes_no_hit(trace, shape):
    workload = Workload(read_trace(trace), "output")
    settings = Settings(shape=shape, tokens=16384, window_tokens=8192, states=16, max_running=2)
    plain, timed = play(workload, settings), play(workload, settings, warmup=4, timed=True)
    assert plain.cache_seconds is None and timed.cache_seconds is not None
    assert plain.hits[4:] == timed.hits and any(timed.hits)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", "3000"], "line 9: the longest request, of 3,348 + 300 tokens, does not fit"),
        (["--window-tokens", "128"], "line 1: this request of 1,300 + 300 tokens does not fit"),
        (["--states", "9", "--concurrency", "2"], "9 are too few for 2"),
        (["--warmup", "12"], "warm-up is 12 of 12"),
        (["--policy", "best"], "unknown eviction policy 'best'"),
        (["--stock-policy", "frequency"], "refuses 'frequency'"),
        (["--stock-policy-config", '{"x": 1}'], "refuses 'lru'"),
        (["--policy-config", "[]"], "give a JSON object"),
        (["--policy-config", "[" * 100_000], "give a JSON object"),
        (["--shape", "swa", "--states", "8"], "--states needs a --shape with mamba"),
        (["--block-size", "64"], "line 1: 1300 tokens make 21 blocks"),
        (["--chunk", "8"], "chunk is 8"),
    ],
)
def test_faults_are_named(trace, flags, message):
    result = replay(trace, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_trace_on_standard_input_with_its_warnings(trace):
    flags = "--shape", "full", "--only", "stock", "--block-size", "512"
    piped = gzip.compress(trace.read_bytes() + b'{"input_le')
    result = CliRunner().invoke(main, ["replay", "-", *SMALL, "--json", *flags], input=piped)
    assert json.loads(result.stdout)["ceiling"] == report(trace, *flags)["ceiling"]
    assert "warning: standard input, line 13: the last line is cut short" in result.stderr


@pytest.mark.parametrize("names", [["\x1b[2J\x9b"], ["one", "\x1b[2J\x9b"]])
def test_a_file_name_cannot_drive_the_terminal(names):
    result = CliRunner().invoke(main, ["replay", *names], color=True)
    assert result.exit_code == 2 and r"\x1b[2J\x9b" in result.stderr


def test_the_fewest_states_that_are_accepted_are_enough(trace):
    found = report(trace, "--states", "10", "--concurrency", "2", "--chunk", "512")
    assert len(found["caches"]) == 2


def test_stock_keeps_the_states_of_chunks_only_at_level_3(tmp_path):
    first = next(conversations(1, 1))
    trace = write_trace(tmp_path, [first, {**first, "hash_ids": [0, 1, 99]}])
    flags = "--shape", "mamba", "--chunk", "512", "--only", "stock", "--stock-checkpoint-level"
    if not HAS_CHECKPOINT_LEVELS:
        assert "has no checkpoint levels" in replay(trace, *flags, "3").stderr
    else:
        hits = [report(trace, *flags, level)["caches"]["stock"]["hit_tokens"] for level in "23"]
        assert hits == [0, 1024]


@pytest.fixture
def benchmark(trace, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.chdir(tmp_path)
    from benchmark_hits import main

    def run(experiment, *flags):
        flags += "--trace", str(trace), "prompt", "0", "--budget", "1000000", "--shape", "full"
        flags += "--policy", "frequency", "--stock-policy", "lru"
        result = CliRunner().invoke(main, [experiment, *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    return run


def test_the_benchmark_resumes_and_redraws_from_its_file(benchmark, tmp_path):
    assert "Same pools: 1.00x" in benchmark("grid").stdout
    header, ours, stock = (tmp_path / "hits.csv").read_text().splitlines()
    head, rate = ours.rsplit(",", 1)
    (tmp_path / "hits.csv").write_text(f"{header}\n{head},{float(rate) / 2}\n")
    assert "Same pools: 0.50x" in benchmark("grid").stdout
    assert (tmp_path / "hits.csv").read_text().splitlines()[2:] == [stock]
    assert "Same pools: 1.00x" in benchmark("grid", "--redo", "unified-cache").stdout
    pytest.importorskip("matplotlib")
    benchmark("memory", "--no-replay")
    assert ElementTree.parse(tmp_path / "hits.svg").getroot().tag.endswith("svg")


def test_the_benchmark_rates_each_part_of_a_switch(benchmark, tmp_path):
    chat = write_trace(tmp_path, conversations(12, 2), "chat.jsonl")
    rows = benchmark("switch", "--trace", str(chat), "none", "0").stdout.splitlines()[2:5]
    parts = [(cells[1], cells[5]) for cells in (row.replace(" ", "").split("|") for row in rows)]
    assert parts[0] == ("1.chat", "0.0%")
    assert parts[1][0] == "2.trace"
    assert parts[2] == ("3.chat", f"{1024 / 2324:.1%}")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
