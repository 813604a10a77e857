"""`unified-cache plan TRACE --memory SIZE -- LAUNCH_LINE`."""

import json
import random
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import OVERADMITS_ON_SHARED_MEMORY
from support.checking import findings
from support.inputs import configs
from support.inputs.traces import conversations, long_prompts, row, write_trace
from unified_cache.launch.line import Line
from unified_cache.plan.trials import Candidate, Trial
from unified_cache.plan.verdict import Kept, judge
from unified_cache.replay.traffic import one_replica, usual_concurrency
from unified_cache.tools.cli import main
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=30, suite="unit")

OURS = "--radix-cache-backend unified-cache"
SMALL = "--page-size 64 --chunked-prefill-size 512 --max-running-requests 2"
MTP = (
    "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1"
    " --speculative-num-draft-tokens 4"
)


@pytest.fixture
def run(tmp_path):
    trace = write_trace(tmp_path, conversations(12, 2))

    def run(command, options, line):
        words = [command, str(trace), *options.split(), "--", *line.split()]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return run


def answer(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_the_verdict_is_what_replaying_both_lines_shows(run, tmp_path):
    line = f"A=1 sglang serve {configs.window_model(tmp_path / 'model')} {SMALL} --api-key hush"
    options, report = "--memory 200MiB --concurrency 8 --json", tmp_path / "report.html"
    found = answer(run("plan", f"{options} --report {report}", line))
    verdict = found["verdict"]
    assert verdict["launch_line"][:3] == ["A=1", "sglang", "serve"]
    assert OURS in verdict["text"]
    before = answer(run("replay", f"{options} --only stock", line))["caches"]["stock"]
    printed = " ".join(verdict["launch_line"])
    (after,) = answer(run("replay", f"{options} --only unified-cache", printed))["caches"].values()
    assert verdict["saved_tokens"] == before["computed_tokens"] - after["computed_tokens"] > 0
    assert (found["given"], verdict["hit_rate"]) == (found["stock_at_default"], after["hit_rate"])
    assert (found["settings"]["concurrency"], found["settings"]["concurrency_reached"]) == (8, 2)
    assert None not in (found["default"]["hit_rate"], found["shared"]["hit_rate"])
    page = report.read_text()
    assert page.index(f"saves {verdict['saved_tokens']:,}") < page.index("<table")
    assert ("hush" in printed, "hush" in page) == (True, False)


def test_with_ample_memory_stock_does_as_well(run, tmp_path):
    line = f"--model-path {configs.window_model(tmp_path / 'model')} {SMALL}"
    result = run("plan", "--memory 8GiB --requests 16", line)
    verdict, printed, *_ = result.stdout.split("\n\n")
    assert verdict.startswith("Change nothing")
    assert "Stock's cache does as well" in verdict.replace("\n", " ")
    assert OURS not in printed


@pytest.mark.parametrize(
    ("build", "memory", "flags"),
    [
        (configs.state_model, "400MiB", f"{SMALL} {MTP}"),
        (configs.state_model, "400MiB", "--tp 2 --attn-dp-size 2 --page-size 64"),
        (configs.window_model, "200MiB", f"{SMALL} --enable-hierarchical-cache --hicache-ratio 2"),
        (configs.compressed_model, "1GiB", "--max-running-requests 2"),
    ],
    ids=["mtp", "dp-attention", "host", "compressed"],
)
def test_the_planned_flags_give_the_planned_pools(run, tmp_path, build, memory, flags):
    model = build(tmp_path / "model")
    line = f"--model-path {model} {flags} {OURS}"
    found = answer(run("plan", f"--memory {memory} --concurrency 2 --requests 16 --json", line))
    for name, words in (("planned", found["flags"]), ("default", line.split())):
        pools = findings("--model-path", model, *words, memory=memory)["pools"]["unified-cache"]
        sizes = {name: pools[name] or 0 for name in ("tokens", "window_tokens", "states")}
        assert sizes.items() <= found[name].items()
        assert found[name]["failure"] is None


def test_sizes_in_the_line_get_a_row_and_are_taken_out(run, tmp_path):
    model = configs.window_model(tmp_path / "model")
    line = f"--model-path {model} {SMALL} {OURS} --max-total-tokens=4096"
    result = run("plan", "--memory 8GiB --requests 16", line)
    assert result.stdout.startswith("Remove --max-total-tokens. That saves")
    assert "as given" in result.stdout.split("Hit rate")[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-lmcache --enable-int8-mamba-checkpoint", "--enable-lmcache is not supported"),
        ("--disaggregation-mode prefill", "cannot play --disaggregation-mode"),
    ],
)
def test_a_line_that_cannot_be_planned(run, tmp_path, flags, cause):
    line = f"--model-path {configs.state_model(tmp_path / 'model')} {flags}"
    result = run("plan", "--memory 1GiB", line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("build", "memory", "flags"),
    [
        (configs.state_model, "1GiB", ""),
        (configs.window_model, "400MiB", "--chunked-prefill-size 4096"),
    ],
    ids=["states", "windows"],
)
def test_no_split_runs_fewer_requests_unless_the_peak_is_named(run, tmp_path, build, memory, flags):
    line = f"--model-path {build(tmp_path / 'model')} --page-size 64 {flags}"

    def rooms(options):
        found = answer(run("plan", f"--memory {memory} --requests 4 --json {options}", line))
        tried = found["verdict"], *found["candidates"]
        return found["given"]["running_requests"], min(each["running_requests"] for each in tried)

    given, least = rooms("")
    assert least >= given > 8
    assert 2 <= rooms("--concurrency 2")[1] < given


def test_stock_gets_the_running_limit_that_this_cache_gets(run, tmp_path):
    write_trace(tmp_path, conversations(2, 4))
    model = configs.window_model(tmp_path / "model")
    line = f"--model-path {model} --page-size 64 --chunked-prefill-size 2048"
    options = "--memory 90MiB --concurrency 8 --json"
    found = answer(run("plan", options, line))
    limit = f"--max-running-requests {found['planned']['running_requests']}"
    replayed = answer(run("replay", f"{options} --only stock", f"{line} {limit}"))
    rate = replayed["caches"]["stock"]["hit_rate"]
    assert found["stock_at_default_limited"]["hit_rate"] == rate
    assert rate > found["stock_at_default"]["hit_rate"]


def test_a_plan_is_made_though_stock_runs_out_of_shared_memory(run, tmp_path):
    write_trace(tmp_path, long_prompts())
    model = configs.state_model(tmp_path / "model")
    line = f"--model-path {model} --page-size 64 --chunked-prefill-size 4096"
    found = answer(run("plan", "--memory 200MiB --concurrency 12 --json", line))
    assert (found["shared"]["failure"], found["stock_at_shared"]["hit_rate"]) == (None, None)
    is_said = "would have stopped with stock (shared)" in " ".join(found["notes"])
    assert found["stock_at_shared"]["stopped"] == is_said == OVERADMITS_ON_SHARED_MEMORY


def trial(flags, computed, room=8):
    limit = room if "limit" in flags else None
    candidate = Candidate(Line(tuple(flags.split())), "ours" in flags, 1, limit)
    rate = None if computed is None else 1 - computed / 2000
    return Trial(candidate, room=room, hit_rate=rate, computed=computed or 0, failure="No room.")


@pytest.mark.parametrize(
    ("computed", "choice", "saved", "said"),
    [
        ((1000, 995, 991, 1000), 0, 0, "Stock's cache does as well"),
        ((1000, 600, 598, 900), 1, 400, "Set --ours. That saves 400 prefill tokens"),
        (
            (1000, 600, 500, 900),
            2,
            500,
            "room for 2 running requests, not 8. Stock's cache hits 55",
        ),
        ((1000, 1000, 500, 501), 2, 500, "Stock's cache can do as well"),
        ((1000, 1000, 500, 400), 3, 600, "Stock's cache does better here: this one hits 75.0%"),
        ((None, 600, 600, 900), 1, None, "the line fails: No room."),
    ],
)
def test_the_smallest_change_that_pays_is_chosen(computed, choice, saved, said):
    lines = "--a", "--a --ours", "--a --ours --size 1", "--a --size 1"
    given, *others = map(trial, lines, computed, (8, 8, 2, 2))
    verdict = judge(given, others, Kept())
    assert (verdict.choice, verdict.saved) == ([given, *others][choice], saved)
    assert said in " ".join(verdict.sentences)
    assert verdict.stock_does_as_well == ("as well" in said or "better" in said)


@pytest.mark.parametrize(
    ("kept", "choice", "said"),
    [
        (Kept(8, 8), "--a --ours --limit", "hits 70.0% at best, with a limit of 8 running"),
        (Kept(99, 8), "--a --ours --size", "With room for only 8 running requests, this cache"),
        (Kept(99, 46), "--a --ours", "this cache hits 80.0%. If that is room enough, give"),
    ],
)
def test_a_line_that_lowers_a_limit_is_told_of_but_not_printed(kept, choice, said):
    others = [trial("--a --ours", 900, 46), trial("--a --ours --limit", 400)]
    others += [trial("--a --ours --size", 500), trial("--a --limit", 600)]
    verdict = judge(trial("--a", 1000, 46), others, kept)
    assert " ".join(verdict.choice.candidate.line.flags) == choice
    assert said in " ".join(verdict.sentences)


def test_a_replica_gets_whole_conversations_though_all_share_a_system_prompt(tmp_path):
    system, rows = list(range(1, 9)), []
    for turn in range(1, 4):
        for user in random.Random(turn).sample(range(12), 12):
            blocks = system + [100 * (user + 1) + block for block in range(turn)]
            rows.append(row(512 * len(blocks), 1, blocks))
    workload = Workload(read_trace(write_trace(tmp_path, rows)))
    share, concurrency, _ = one_replica(workload, 10, 4)
    lengths = [record.input_length // 512 for record in share.records]
    assert (sorted(lengths), concurrency) == ([9] * 3 + [10] * 3 + [11] * 3, 3)
    assert [hit // 512 for hit in share.ceilings(1)[3:]] == [each - 1 for each in lengths[3:]]


def test_a_recording_is_one_replicas_and_knows_its_peak(tmp_path):
    def recorded(number, start, end):
        times = {"timestamp": start, "end_timestamp": end, "block_size": 16}
        return row(16, 16, [number]) | times | {"output_hash_ids": [100 + number]}

    spans = [(0, 10), (1, 4), (2, 4), (4, 6), (5, 6)]
    rows = [recorded(number, *span) for number, span in enumerate(spans)]
    workload = Workload(read_trace(write_trace(tmp_path, rows)))
    assert usual_concurrency(workload) == 3
    assert one_replica(workload, 3, 4)[:2] == (workload, 3)


def test_a_split_makes_room_for_more_requests_than_the_default_sizes_run(
    run, tmp_path, monkeypatch
):
    monkeypatch.setenv("UNIFIED_CACHE_SHARED_MEMORY", "0")  # shared memory has no sizes
    line = f"--model-path {configs.state_model(tmp_path / 'model')} --page-size 64"
    room = findings(*line.split(), memory="1GiB")["pools"]["unified-cache"]["running_requests"]
    found = answer(run("plan", f"--memory 1GiB --concurrency {room + 2} --json", line))
    assert found["planned"]["running_requests"] >= room + 2
    found = answer(run("plan", f"--memory 1GiB --concurrency {room * 9} --json", line))
    assert f"too little for all {room * 9:,}" in " ".join(found["notes"])


def test_a_line_without_a_prefix_cache_is_told_so(run, tmp_path):
    line = f"--model-path {configs.window_model(tmp_path / 'model')} --disable-radix-cache"
    result = run("plan", "--memory 1GiB", line)
    assert (result.exit_code, "Remove --disable-radix-cache" in result.stderr) == (2, True)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
