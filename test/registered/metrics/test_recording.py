"""UNIFIED_CACHE_RECORD: what is written, what stops it, and how it replays."""

import json
import random
import resource
import sys
from contextlib import contextmanager

import pytest
from sglang.srt.runtime_context import get_parallel
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import FIXTURES
from support.in_process.engine import GRANTED, NOT_GRANTED
from support.in_process.hints import action, flood, hinted, release, retain
from support.in_process.scheduler import SMALL, TRACK_INTERVAL, follow_up, serving, text
from unified_cache.metrics.recorder import Recorder, open_recorder
from unified_cache.names import CHECKPOINT
from unified_cache.replay.playback import play
from unified_cache.replay.settings import Settings
from unified_cache.settings import StartupError
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=20, suite="unit")

RECORD_VARIABLE, RECORD_CAP_VARIABLE = "UNIFIED_CACHE_RECORD", "UNIFIED_CACHE_RECORD_MAX_MIB"

VERSION_1 = FIXTURES / "recording_v1.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


@contextmanager
def recording(path, **settings):
    with serving(policy="lru", environment={RECORD_VARIABLE: str(path)}, **settings) as server:
        yield server
    server.engine.cache.monitor.recorder.wait()


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replay(path, **settings):
    flags = {"mamba_track_interval": TRACK_INTERVAL}
    settings = Settings(policy="lru", server_args=flags, **SMALL | settings)
    return play(Workload(read_trace(path)), settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": "full", "page": 16, "tokens": 2048},
        {"shape": "swa", "page": 64},
        {"shape": "mamba", "strategy": "no_buffer"},
        {"shape": "swa+mamba", "page": 16, "states": 20, "max_running": 4},
    ],
    ids=str,
)
def test_a_replay_has_the_hits_of_the_recorded_run(path, settings):
    rng = random.Random(1)
    with recording(path, **settings) as server:
        requests = [server.serve(text(5), 3)]
        for _ in range(40):
            earlier = rng.choice(requests[-8:])
            whole = [*earlier.prompt, *earlier.output]
            kept = rng.choice([len(whole), len(whole), len(earlier.prompt), len(whole) - 2, 0])
            requests.append(server.serve(whole[:kept] + text(rng.randrange(1, 90)), 40))
    outcome = replay(path, **settings)
    assert outcome.hits == [request.hit for request in requests]
    assert sum(outcome.misses.values()) == outcome.computed
    assert outcome.hit_rate > 0.3


@pytest.mark.parametrize(
    ("fields", "written"),
    [
        ({"priority": 3}, {"priority": 3}),
        (retain(90), {"retain_seconds": 90}),
        ({**retain(90), "cache_salt": "secret"}, {"retain_seconds": 90}),
    ],
)
def test_a_replay_honours_the_recorded_priorities_and_hints(path, fields, written):
    pools = {"shape": "full", "tokens": 2048}
    environment = {RECORD_VARIABLE: str(path)}
    with serving(policy="adaptive", environment=environment, **pools) as server:
        requests = [server.serve(text(300), **fields), server.serve(text(300), **release())]
        requests += [server.serve(text(260)) for _ in range(10)]
        requests.append(server.serve(follow_up(requests[0]), **fields))
    server.engine.cache.monitor.recorder.wait()
    kept, released, plain, *_ = rows(path)
    assert written.items() <= kept.items() and ("tenant" in kept) == ("cache_salt" in fields)
    assert released["retain_seconds"] == 0
    assert not {"priority", "retain_seconds", "tenant"} & plain.keys()
    assert requests[-1].hit >= 300 and "secret" not in path.read_text()
    for granted, hit in (GRANTED, requests[-1].hit), (NOT_GRANTED, 0):
        settings = Settings(environment=granted, **SMALL | pools)
        assert play(Workload(read_trace(path)), settings).hits[-1] == hit


def test_while_it_thrashes_a_replay_protects_those_who_were_in_the_servers_queue(path):
    rng, settings = random.Random(1), {"shape": "full", "page": 16, "max_running": 4}
    with recording(path, **settings) as server:
        prompts = [text(320) for _ in range(12)]
        for _ in range(150):
            server.serve(rng.choice(prompts), 1)

    def hit_rate(queued_ms):
        times = [{"timestamp": 100 * n, "end_timestamp": 100 * n + 50} for n in range(150)]
        changed = [a | b | {"queued_ms": queued_ms} for a, b in zip(rows(path), times, strict=True)]
        path.write_text("".join(json.dumps(row) + "\n" for row in changed))
        return replay(path, tokens=1536, **settings).hit_rate

    assert hit_rate(0) == hit_rate(90) < hit_rate(350) - 0.05


def test_a_replay_takes_the_recorded_checkpoints(path):
    with recording(path, shape="swa", page=16) as server:
        first = server.serve(text(300), **hinted(action(CHECKPOINT, positions=[100])))
        assert server.serve([*first.prompt[:100], *text(50)]).hit == 96
    assert [row.get("breakpoints") for row in rows(path)] == [[100], None]
    assert list(replay(path, shape="swa", page=16).hits) == [0, 96]
    path.write_text(path.read_text().replace("[100]", '["a"]'))
    with pytest.raises(TraceError, match="breakpoints must be a list of lengths"):
        read_trace(path)


@pytest.mark.parametrize(("seconds", "is_kept"), [(1, False), (90, True)])
def test_a_replayed_hint_lasts_by_the_recordings_clock(path, seconds, is_kept):
    with recording(path, shape="full") as server:
        first = server.serve(text(300), **retain(seconds))
        flood(server, 10)
        server.serve(follow_up(first))
    lines = [
        row | {"timestamp": 1000 * at, "end_timestamp": 1000 * at + 1}
        for at, row in enumerate(rows(path))
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    assert bool(replay(path, shape="full", tokens=2048, environment=GRANTED).hits[-1]) == is_kept


def test_a_retracted_request_is_written_once(path):
    with recording(path) as server:
        request = server.submit(text(50), 20)
        server.step()
        server.retract(request)
    assert [(row["input_length"], row["output_length"]) for row in rows(path)] == [(50, 20)]


def test_namespaces_flushes_and_recordings_share_no_id(path):
    prompt = text(64)
    for _ in range(2):
        with recording(path) as server:
            for fields in ({}, {}, {"cache_salt": "secret"}, {"extra_key": "secret"}):
                server.serve(prompt, **fields)
            server.flush()
            server.serve(prompt)
    first, second = rows(path), rows(path.with_name("trace.1.jsonl"))
    assert first[0]["hash_ids"] == first[1]["hash_ids"]
    assert len({name for row in first + second for name in row["hash_ids"]}) == 2 * 4 * 4
    assert "secret" not in path.read_text()


def fill(recorder):
    for number in range(20):
        recorder.add(number, (), text(100), text(5))
    recorder.wait()


def test_the_cap_stops_it_at_a_whole_line(path, caplog):
    fill(Recorder(path, 2000, page=1))
    assert 1500 < path.stat().st_size <= 2000
    assert len(read_trace(path)) == len(rows(path))
    assert sum("size cap" in line for line in caplog.messages) == 1


def test_a_write_that_fails_stops_the_recording_and_not_the_server(path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with recording(path) as server:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            requests = [server.serve(text(100)) for _ in range(10)]
            server.engine.cache.monitor.recorder.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert server.serve(follow_up(requests[-1])).hit == 100
    assert 0 < len(rows(path)) < 10
    assert sum("stopped recording" in line for line in caplog.messages) == 1


def test_a_file_cut_short_replays(path):
    fill(Recorder(path, 1 << 20, page=1))
    path.write_bytes(path.read_bytes()[:-40])
    assert len(replay(path).hits) == 19


def test_each_replica_has_a_file_of_its_own(path, monkeypatch):
    monkeypatch.setenv(RECORD_VARIABLE, str(path))
    with get_parallel().override(dp_rank=1):
        assert open_recorder(1).path.name == "trace.dp1.jsonl"


def test_a_replay_is_not_recorded(path, monkeypatch):
    monkeypatch.setenv(RECORD_VARIABLE, str(path))
    replay(VERSION_1)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "cap", "message"),
    [
        ("missing/trace.jsonl", "", "cannot record to .*No such file"),
        ("", "", "names the folder"),
        ("trace.jsonl", "1GB", f"{RECORD_CAP_VARIABLE} is '1GB'"),
        ("trace.jsonl", "0", "at least 1"),
    ],
)
def test_a_bad_setting_stops_start_up(tmp_path, monkeypatch, name, cap, message):
    monkeypatch.setenv(RECORD_VARIABLE, str(tmp_path / name))
    monkeypatch.setenv(RECORD_CAP_VARIABLE, cap)
    with pytest.raises(StartupError, match=message):
        open_recorder(1)


def test_a_recording_of_version_1_still_opens():
    """Never write that file again: it stands for those that operators have kept."""
    assert replay(VERSION_1).hits == [0, 59, 0, 50, 98]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
