"""`unified-cache plan` on small traces."""

import json
import shlex
import sys
from html.parser import HTMLParser
from itertools import count
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs.traces import conversations, row, write_trace
from unified_cache.cpu.exact import ExactModel
from unified_cache.plan import planner
from unified_cache.replay import traffic
from unified_cache.replay.playback import play
from unified_cache.replay.settings import Settings
from unified_cache.tools.cli import main
from unified_cache.traces.reader import read_trace
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=30, suite="unit")

SMALL = ("--memory", "8MiB", "--concurrency", "1")
LINE = "--page-size 64 --chunked-prefill-size 1024"
MARKUP = "<img src=x onerror=alert(1)>&amp;'\"[bold]\x1b"


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path, conversations(8, 3))


@pytest.fixture
def model(tmp_path):
    return ExactModel("FSSSSSM", window=128).save(tmp_path / "model")


def plan(trace, model, *flags, line=""):
    words = ["plan", trace, *SMALL, *flags, "--", "--model-path", model, *f"{LINE} {line}".split()]
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def answer(trace, model, *flags, line=""):
    result = plan(trace, model, "--json", *flags, line=line)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_the_plan_is_the_best_candidate_and_a_replay_bears_it_out(trace, model):
    found = answer(trace, model)
    best = found["planned"]
    assert found["format_version"] == 1
    assert found["bytes"] == {"memory": 8 << 20, "full_token": 128, "swa_token": 640, "state": 256}
    assert best["hit_rate"] == max(each["hit_rate"] for each in found["candidates"])
    assert best["hit_rate"] > found["stock_at_default"]["hit_rate"] + 0.2
    assert all(each["bytes"] <= 8 << 20 for each in found["candidates"])
    assert sum(best["miss_tokens"].values()) == round(
        (1 - best["hit_rate"]) * found["trace"]["prompt_tokens"]
    )
    pools = {name: best[name] for name in ("tokens", "window_tokens", "states")}
    for backend, name in (("unified-cache", "planned"), (None, "stock_at_planned")):
        settings = Settings(
            backend=backend, shape="swa+mamba", window=128, chunk=1024, max_running=1, **pools
        )
        assert play(Workload(read_trace(trace)), settings).hit_rate == found[name]["hit_rate"]


def test_the_printed_line_is_the_same_with_any_number_of_jobs(trace, model):
    flags, line = ("--memory", "2MiB"), "--kv-cache-dtype fp8_e4m3"
    verdict, printed, *_ = plan(trace, model, *flags, "--jobs", "1", line=line).stdout.split("\n\n")
    found = answer(trace, model, *flags, line=line)
    assert verdict.replace("\n", " ") == found["verdict"]["text"]
    assert shlex.split(printed.replace("\\\n", "")) == found["verdict"]["launch_line"]
    assert "--kv-cache-dtype fp8_e4m3" in " ".join(found["flags"])
    assert "--model-path" not in found["flags"]


def test_vast_memory_is_not_allocated(trace, tmp_path):
    found = answer(trace, ExactModel("F").save(tmp_path / "plain"), "--memory", "100TiB")
    assert found["planned"]["tokens"] == (100 << 40) // 128
    assert found["planned"]["hit_rate"] == found["ceiling"]["hit_rate"]
    assert "nothing to split" in found["notes"][0]


def test_a_long_trace_is_cut_but_its_longest_request_still_fits(tmp_path, model, monkeypatch):
    monkeypatch.setattr(traffic, "_MOST_WORK", 20_000)
    trace = write_trace(tmp_path, [*conversations(2, 3), row(51_200, 1, list(range(5000, 5100)))])
    found = answer(trace, model)
    assert found["trace"]["requests"] == 4
    assert "only the first 4 requests" in found["notes"][0]
    assert min(each["tokens"] for each in found["candidates"]) > 51_200, found["candidates"]
    assert "play more with --requests" in plan(trace, model, "--warmup", "4").stderr


def test_a_slow_machine_still_tries_the_usual_splits(trace, model, monkeypatch):
    clock = count(planner.time.monotonic(), 300)
    monkeypatch.setattr(planner, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    found = answer(trace, model, "--requests", "4")
    assert len(found["candidates"]) == 4
    assert "Raise --minutes" in found["notes"][0]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    trace = write_trace(tmp_path, conversations(4, 2), name=f"{MARKUP}.jsonl")
    model = ExactModel("FS", window=128).save(tmp_path / MARKUP)
    result = plan(trace, model, "--report", tmp_path / "out.html")
    assert result.exit_code == 0, result.stderr
    page = Page((tmp_path / "out.html").read_text())
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert (page.text.count(shown), result.stdout.count(shown)) == (3, 2)
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert (page.tags.count("polyline"), page.tags.count("circle")) == (2, 8)
    for text in ("sglang.launch_server", "32 MiB", "Splits tried", "Never seen"):
        assert text in page.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "60"], "such as 60GiB"),
        (["--memory", "100KiB"], "100 KiB is too little: serving this trace takes at least"),
        (["--model", "x"], "No such option"),
        (["--warmup", "24"], "Leave some to count"),
        (["--report", "absent/out.html"], "a folder that exists"),
    ],
)
def test_bad_options(trace, model, flags, message):
    result = plan(trace, model, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model-path ./absent", "a folder with a config.json"),
        ("--tp 2", "2 ranks cannot share 1 attention heads"),
        ("--chunked-prefill-size 1000", "divisible by page_size"),
        ("--mamba-radix-cache-strategy no_buffer", "no_buffer"),
    ],
)
def test_bad_lines(trace, model, line, message):
    result = plan(trace, model, line=line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_launch_line_is_needed(trace):
    result = CliRunner().invoke(main, ["plan", str(trace), *SMALL])
    assert (result.exit_code, "give a launch line after --" in result.stderr) == (2, True)


def test_bad_models(trace, model, tmp_path):
    (model / "config.json").write_text("{")
    assert "not a valid JSON file" in plan(trace, model).stderr
    windows_only = ExactModel("SS").save(tmp_path / "windows")
    assert "needs page 1" in plan(trace, windows_only).stderr


def test_the_report_never_replaces_the_trace(trace, model):
    assert "--report names the trace" in plan(trace, model, "--report", trace).stderr
    assert len(read_trace(trace)) == 24


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
