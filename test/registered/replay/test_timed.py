"""A replay on a simulated clock: its loads, its step times, and the commands that use it."""

import json
import sys
from itertools import islice

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import configs
from support.inputs.traces import conversations, row, write_trace
from unified_cache.plan.capacity import Demand, Run, Search
from unified_cache.replay import step_times
from unified_cache.replay.load import Arrivals, Sessions, conversations_of, usual_seconds
from unified_cache.replay.settings import Settings
from unified_cache.replay.step_times import Deployment, NoStepTimesError, Rates, kernel_times
from unified_cache.replay.timed import play_timed
from unified_cache.tools.cli import main
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=20, suite="unit")

RATES = Rates(1000, {1: 10, 3: 30})
POOLS = Settings(shape="full", tokens=1 << 15)
GIVEN = "--prefill-rate 20000 --decode-ms 1=1,8=2"


def workload_of(folder, rows, milliseconds=None):
    if milliseconds is not None:
        rows = [each | {"timestamp": time} for each, time in zip(rows, milliseconds, strict=True)]
    return Workload(read_trace(write_trace(folder, rows), block_size=512))


def unrelated(count):
    return [row(500, 11, [number]) for number in range(count)]


def test_a_prefill_stalls_the_replies_and_a_late_arrival_waits_for_it(tmp_path):
    load = Arrivals(workload_of(tmp_path, unrelated(3), [7000, 7100, 12000]))
    timing = play_timed(load, POOLS, RATES).timing
    # Each prefill takes 0.5 s. The first two then decode together, and the third alone for 0.1 s.
    assert timing.first_tokens == pytest.approx([0.5, 0.9, 0.5])
    assert timing.seconds == pytest.approx(5.6)
    assert (timing.replies, timing.output_tokens) == (3, 33)
    assert (timing.ttft(50), timing.ttft(99)) == pytest.approx((0.5, 0.9))


@pytest.mark.parametrize(("times", "sent"), [([0, 10, 40], [0, 1, 4]), (None, [0, 2, 4])])
def test_a_rate_stretches_the_times_or_spaces_the_requests(tmp_path, times, sent):
    load = Arrivals(workload_of(tmp_path, unrelated(3), times), rate=0.5)
    assert [next(client).delay for client in load.clients()] == pytest.approx(sent)


def test_the_warm_up_is_left_out(tmp_path):
    load = Arrivals(workload_of(tmp_path, unrelated(3), [0, 100, 5000]), warmup=2)
    timing = play_timed(load, POOLS, RATES).timing
    assert (timing.replies, timing.seconds) == (1, pytest.approx(0.6))


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9])
def test_a_logs_times_count_in_any_unit_since_1970(tmp_path, scale):
    times = (int((1_800_000_000 + seconds) * scale) for seconds in (0, 7))
    rows = [{"prompt": [1, 2, time % 7], "max_tokens": 1, "timestamp": time} for time in times]
    first, second = read_trace(write_trace(tmp_path, rows)).records
    assert second.seconds - first.seconds == pytest.approx(7)


def test_a_session_waits_for_its_reply_and_then_for_its_pause(tmp_path):
    workload = workload_of(tmp_path, list(conversations(2, 3)), [0, 0, 2000, 5000, 6000, 6000])
    assert [[(t.place, t.delay) for t in each] for each in conversations_of(workload)] == [
        [(0, 0), (2, 2), (4, 4)],
        [(1, 0), (3, 5), (5, 1)],
    ]
    outcome = play_timed(Sessions(workload, 1, 2000), POOLS, Rates(1e9, {1: 10}))
    # A conversation has 6 s of pauses and three replies of 2.99 s.
    assert outcome.timing.requests_per_second == pytest.approx(3 / 14.97, rel=0.01)
    # A conversation that is played again shares nothing with the time before.
    assert outcome.hit_rate == pytest.approx((1280 + 2304) / (1300 + 2324 + 3348), abs=0.01)


def test_every_cache_gets_the_same_turns(tmp_path):
    load = Sessions(workload_of(tmp_path, list(conversations(5, 3))), 2, 100)
    first, second = (list(load.clients()) for _ in range(2))
    places = [[turn.place for turn in islice(client, 20)] for client in (*first, *second[::-1])]
    assert places[:2] == places[:1:-1] and places[0] != places[1]


def test_requests_that_share_only_a_system_prompt_are_no_sessions(tmp_path):
    rows = [row(2000, 10, [0, 1, 2, 3 + number]) for number in range(20)]
    assert not Search(workload_of(tmp_path, rows), Demand(1, RATES), 1 << 20).in_sessions
    turns = list(conversations(3, 3))
    assert Search(workload_of(tmp_path, turns), Demand(1, RATES), 1 << 20).in_sessions


def test_sessions_that_take_long_to_join_are_measured_for_longer(tmp_path):
    workload = workload_of(tmp_path, unrelated(2))
    seconds = [usual_seconds(workload, count, RATES) for count in (5, 1000)]
    assert seconds == pytest.approx([24 * (0.5 + 0.11), 4 * 1000 * 0.5])


def test_rates_are_interpolated_and_extrapolated():
    assert [RATES.decode([9] * size) for size in (1, 2, 5)] == pytest.approx([0.01, 0.02, 0.05])
    assert RATES.prefill([(100, 300), (0, 50)]) == 0.25


def deployment(path):
    return Deployment(model_path=path, gpu="H200", tensor_ranks=1, expert_ranks=1, has_fp8_kv=False)


def test_kernel_times_grow_with_the_batch_and_the_context(tmp_path):
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 32000,
        "max_position_embeddings": 65536,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    times = kernel_times(deployment(str(tmp_path)))
    assert "SGLang's kernels on 1 x H200" in times.source
    assert 0 < times.prefill([(0, 512)]) < times.prefill([(0, 4096)]) < 1
    assert times.prefill([(0, 4096)]) < times.prefill([(50000, 54096)])
    assert 0 < times.decode([100]) < times.decode([100] * 64) < times.decode([30000] * 64) < 1


def test_without_the_extra_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setattr(step_times, "find_spec", lambda _: None)
    with pytest.raises(
        NoStepTimesError, match="Install the extra `timing`, or give --prefill-rate"
    ):
        kernel_times(deployment("any"))


@pytest.fixture
def command(tmp_path):
    trace = write_trace(tmp_path, conversations(8, 4))
    line = ["--model-path", configs.window_model(tmp_path / "model"), "--page-size", "64"]

    def command(name, options):
        words = [name, str(trace), "--memory", "200MiB", *options.split(), "--", *line]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return command


def test_replay_gives_throughput_and_ttft_for_both_caches(command):
    options = f"--sessions 4 --seconds 4 {GIVEN}"
    report = json.loads(command("replay", f"{options} --json").stdout)
    assert report["clock"] == {
        "simulated": True,
        "step_times": "the rates that you gave",
        "rate": None,
        "sessions": 4,
    }
    table = command("replay", options).stdout
    assert "Time is simulated, with step times from the rates that you gave." in table
    assert len(report["caches"]) == 2
    for timing in (cache["timing"] for cache in report["caches"].values()):
        ttft = timing["ttft_seconds"]
        assert 0 < ttft["median"] <= ttft["p90"] <= ttft["p99"] <= ttft["longest"]
        assert f"{timing['requests_per_second']:.3f}" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"--timed {GIVEN}", "the trace has no times"),
        ("--rate 1 --sessions 2", "not both"),
        ("--rate nan", "a number above 0"),
        ("--rate 1 --prefill-rate 5", "--decode-ms together"),
        ("--rate 1 --prefill-rate 5 --decode-ms 1=2,1=3", "for each batch size once"),
        (GIVEN, "need a simulated clock"),
        ("--rate 1 --seconds 5", "--seconds needs --sessions"),
        ("--sessions 2 --warmup 1", "Remove --warmup"),
        ("--sessions 2 --concurrency 2", "Remove --concurrency"),
        ("--sessions 99999", "not in the range"),
        ("--sessions 1 --seconds 1e9", "86,400 at most"),
    ],
)
def test_a_bad_option_is_named(command, options, message):
    result = command("replay", options)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())


@pytest.mark.parametrize(("rate", "is_within"), [(1.5, True), (3, False)])
def test_a_rate_does_not_pass_only_because_the_trace_ends_in_time(tmp_path, rate, is_within):
    """The server can compute two prompts a second."""
    timing = play_timed(Arrivals(workload_of(tmp_path, unrelated(40)), rate), POOLS, RATES).timing
    assert timing.ttft(100) < 20
    assert Run(rate, timing, 40 / rate).is_within(20) == is_within


def test_plan_finds_the_rate_at_which_first_tokens_come_late(command, tmp_path):
    page = tmp_path / "plan.html"
    result = command("plan", f"--rate 100 --ttft 0.3 {GIVEN} --json --report {page}")
    capacity = json.loads(result.stdout)["capacity"]
    for cache in capacity["caches"].values():
        loads = {each["load"]: each["ttft_seconds"]["p90"] for each in cache["curve"]}
        next_load = min(load for load in loads if load > cache["carries"])
        assert loads[cache["carries"]] <= 0.3 < loads[next_load]
        assert next_load < 1.1 * cache["carries"]
        assert cache["gpus"] == -(-100 // cache["carries"])
    assert "first tokens within 0.3 s, this line carries" in capacity["text"]
    assert page.read_text().count("against load. The table below") == 2


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
