"""Mooncake and WEKA traces, in the forms that people have them."""

import gzip
import json
import random
import re
import sys
import tracemalloc

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import FIXTURES, run
from support.inputs.traces import as_played, conversations, row, write_trace
from unified_cache.traces import files
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=20, suite="unit")
pytestmark = pytest.mark.without_sglang

GOOD = json.dumps(row(600, 5, [7, 8])).encode()
ROWS = [{"timestamp": 5 * at, **each} for at, each in enumerate(conversations(3, 3))]


def lines(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows)


def respelled(spell):
    return lines(json.loads(json.dumps(ROWS), parse_int=spell))


def read(tmp_path, content, **options):
    (path := tmp_path / "file").write_bytes(content.encode() if type(content) is str else content)
    return read_trace(path, **options)


FORMS = {
    "gzip": gzip.compress(lines(ROWS).encode()),
    "joined gzip": b"".join(gzip.compress(lines([each]).encode("utf-8-sig")) for each in ROWS),
    "gzipped utf-16": gzip.compress(lines(ROWS).encode("utf-16")),
    **{name: lines(ROWS).encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "crlf": lines(ROWS).replace("\n", "\r\n"),
    "cr": lines(ROWS).replace("\n", "\r"),
    "blank lines": "\n" + lines(ROWS).replace("\n", "\n \t\n"),
    "no last newline": lines(ROWS).rstrip(),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in ROWS),
    "extra fields": lines({"prompt": "é\u2028", "x": [None, -1e-9, True], **each} for each in ROWS),
    "python's floats": lines({**each, "x": [float("nan"), float("-inf")]} for each in ROWS),
    "quoted numbers": respelled(str),
    "floats": respelled(float),
    "text ids": lines({**one, "hash_ids": [f"h{at}" for at in one["hash_ids"]]} for one in ROWS),
    "unsorted": lines(ROWS[::-1]),
    "unsorted and quoted": "\n".join(respelled(str).splitlines()[::-1]),
    "dates": lines(
        {**each, "timestamp": f"2026-01-01T00:{each['timestamp']:02}:00Z"} for each in ROWS[::-1]
    ),
    "no times": lines(conversations(3, 3)),
}


@pytest.mark.parametrize("chunk", [5, files.CHUNK])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(tmp_path, monkeypatch, form, chunk):
    clean = as_played(read(tmp_path, lines(ROWS)))
    monkeypatch.setattr(files, "CHUNK", chunk)
    assert as_played(read(tmp_path, FORMS[form])) == clean


def test_the_limit_takes_the_earliest(tmp_path):
    trace = read(tmp_path, FORMS["unsorted"], limit=2)
    assert [record.place.line for record in trace.records] == [9, 8]


def test_a_last_line_cut_anywhere_is_skipped(tmp_path):
    last = '{"a": [true, null, -1.5e+3, "é\\n\\ud83d\\ude00"], "hash_ids": [10, 11]}'.encode()
    for end in range(1, len(last)):
        trace = read(tmp_path, GOOD + b"\n" + last[:end], block_size=512)
        assert len(trace) == 1
        assert trace.warnings == [
            f"{tmp_path}/file, line 2: the last line is cut short, and was skipped."
        ]


@pytest.mark.parametrize("size", [1, 16, 100, 512, 2048])
@pytest.mark.parametrize("partial", [0, 1])
def test_the_block_size_is_inferred(tmp_path, size, partial):
    rows = [
        row(size * n + 1, 1, list(range(n + (partial or size == 1)))) for n in (1, 2 * size + 2)
    ]
    trace = read(tmp_path, lines(rows))
    assert (trace.block_size, trace.warnings) == (size, [])


def test_a_writer_treats_all_partial_blocks_alike(tmp_path):
    trace = read(tmp_path, lines([row(128, 1, [1, 2]), row(65, 1, [1, 3])]))
    assert (trace.block_size, trace.warnings) == (64, [])


def test_a_block_size_in_doubt(tmp_path):
    short = row(100, 1, [1, 2])
    with pytest.raises(TraceError, match=r"any block size from 34 to 99\. Give --block-size"):
        read(tmp_path, lines([short]))
    assert read(tmp_path, lines([short]), block_size=50).block_size == 50
    assert read(tmp_path, lines([short, {**short, "block_size": "64"}])).block_size == 64
    with pytest.raises(TraceError, match="line 1: block_size is 64, but --block-size is 50"):
        read(tmp_path, lines([{**short, "block_size": 64}]), block_size=50)
    assert (
        "201 to 599. Taking Mooncake's 512; give --block-size" in read(tmp_path, GOOD).warnings[0]
    )


def plus(text):
    return GOOD[:-1] + b", " + text + b"}"


BAD_LINES = {
    "the file ends before this JSON does": GOOD[:20] + b"\n",
    "not JSON at line 4, column 1": GOOD[:-1] + b"\n" + GOOD,
    'not JSON at character 1 (Expecting value; found "oops")': b"oops\n",
    'not JSON at character 1 (Expecting an object; found "oops")': b"oops",
    'found "\\u001b[2J"': b"\x1b[2J",
    "not Unicode text at character 3": b'{"\xff": 1}',
    "nested too deep": b'{"a":' + b"[" * 100_000,
    "too many digits": GOOD.replace(b"600", b"6" * 5000),
    "item 1: expected a JSON object, found 1": b"[1]",
    "item 2: the file ends before this JSON does": b"[" + GOOD,
    'the field "input_length" has two values': plus(b'"input_length": 601'),
    "hash_ids is missing": b'{"input_length": 1, "output_length": 1}',
    "input_length must be a whole number from 1": GOOD.replace(b"600", b"0"),
    "not true": GOOD.replace(b"600", b"true"),
    'not "1.000"': GOOD.replace(b"600", b'"1.000"'),
    "to 33554432, not 99999999999": GOOD.replace(b": 5", b": 99999999999"),
    "hash_ids must be a list, not 7": GOOD.replace(b"[7, 8]", b"7"),
    "whole numbers or strings, not null": GOOD.replace(b"8]", b"null]"),
    "whole numbers or strings, not 1e+19": GOOD.replace(b"8]", b"1e19]"),
    "2 ids for only 1 tokens": GOOD.replace(b"600", b"1"),
    "2 hash_ids for 6000 tokens fit no block size from 201 to 599": GOOD.replace(b"600", b"6000"),
    "block_size is 64, but the requests before it allow 201 to 599": plus(b'"block_size": 64'),
    "timestamp must be a number or an ISO 8601 time, not NaN": plus(b'"timestamp": NaN'),
    "line 1 has no time, so their order is unknown": plus(b'"timestamp": 1'),
    "a recorded request needs timestamp": plus(b'"output_hash_ids": []'),
    "output_hash_ids has 0 ids": plus(
        b'"output_hash_ids": [], "timestamp": 0, "end_timestamp": 1, "block_size": 512'
    ),
    "this is an OpenAI-style request, after a Mooncake request": b'{"prompt": [1]}',
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_named_with_its_cause(tmp_path, cause):
    with pytest.raises(TraceError, match=f"file, line 3[:,] .*{re.escape(cause)}"):
        read(tmp_path, GOOD + b"\r\n\n" + BAD_LINES[cause])


RECORDING = [
    json.loads(line) for line in (FIXTURES / "recording_v1.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("line", [1, 3, 5])
@pytest.mark.parametrize("version", [2, "2", 10**30, 0, -1, 1.5, "1.1", "v2", True, None, [1]])
def test_another_version_of_a_recording_is_refused_on_any_line(tmp_path, line, version):
    rows = list(RECORDING)
    rows[line - 1] = {**rows[line - 1], "recording_version": version}
    cause = f"line {line}: recording_version is {json.dumps(version)}, and this release reads 1."
    with pytest.raises(TraceError, match=re.escape(cause)) as refusal:
        read(tmp_path, lines(rows), limit=1)
    assert ("Upgrade" in str(refusal.value)) == (version in (2, "2", 10**30))


@pytest.mark.parametrize("more", [{}, {"prompt": [1]}, {"requests": []}])
def test_a_newer_recording_is_refused_whatever_its_fields(tmp_path, more):
    with pytest.raises(TraceError, match="line 1: recording_version is 2"):
        read(tmp_path, lines([{"recording_version": 2, **more}]))


def test_what_a_recorded_request_continues_is_an_id_like_the_others(tmp_path):
    def named(digits):
        return f"h{digits}" if len(digits) > 9 else int(digits)

    renamed = lines(json.loads(json.dumps(RECORDING), parse_int=named))
    assert as_played(read(tmp_path, renamed)) == as_played(read(tmp_path, lines(RECORDING)))
    with pytest.raises(TraceError, match="line 1: continues must hold whole numbers or strings"):
        read(tmp_path, lines([{**RECORDING[0], "continues": 1e19}]))


def test_ids_that_round_to_one_float_stay_apart(tmp_path):
    ids = ["0e12", "0e13", (1 << 64) - 1, (1 << 64) - 2, str((1 << 64) - 3)]
    trace = read(tmp_path, lines(row(512, 1, [each]) for each in ids), block_size=512)
    assert trace.distinct_blocks == len(ids)


def turn(seconds, ids):
    return {"t": seconds, "type": "n", "in": 64 * len(ids) + 3, "out": 2, "hash_ids": ids}


def agent(seconds, *requests):
    return {"t": seconds, "type": "subagent", "requests": requests}


def weka(*requests, **more):
    return {"block_size": 64, "requests": requests, **more}


def nested(depth):
    return agent(0, nested(depth - 1)) if depth else turn(0, [1])


BAD_FILES = {
    "there is no request in it": "\n[]",
    "line 1: the file ends before this JSON does": GOOD[:20],
    "gzip data is damaged or cut short": gzip.compress(GOOD)[:-9],
    "not Unicode text at character 1. Give JSON, plain or gzipped": b"\x28\xb5\x2f\xfd",
    'or prompt (OpenAI), but the fields are ["a"]': '{"a": 1}',
    "line 1: requests must be a list, not 3": '{"requests": 3}',
    "request 2, request 1: the field in is missing": lines(
        [weka(turn(0, [1]), agent(1, {"t": 0}))]
    ),
    "request 1: expected a JSON object, found 3": lines([weka(3)]),
    't must be a number of seconds, not "soon"': lines([weka(turn("soon", [1]))]),
    "hash_id_scope must be local or global": lines([weka(hash_id_scope="team")]),
    "sub-agents are nested over 32 deep": lines([weka(nested(33))]),
    "67 tokens make 3 blocks of 32, but hash_ids has 1": lines([weka(turn(0, [1]), block_size=32)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    with pytest.raises(TraceError, match=f"file.*{re.escape(cause)}"):
        read(tmp_path, BAD_FILES[cause])


def test_a_bad_path_is_named_with_its_cause(tmp_path):
    with pytest.raises(TraceError, match=r"a\\x1b\\n\\u202e: cannot be read: No such file"):
        read_trace(tmp_path / "a\x1b\n\u202e")
    with pytest.raises(TraceError, match="the folder has no file ending in"):
        read_trace(tmp_path)
    for name in ("a.jsonl", "b.jsonl"):
        write_trace(tmp_path, ROWS, name)
    with pytest.raises(TraceError, match=r"b\.jsonl, line 1: its ids may or may not .*a\.jsonl"):
        read_trace(tmp_path)


@pytest.mark.parametrize(
    ("start", "filler"), [("", " "), ('{"a": "', "x"), ('{"a": [', "1,"), ("Finish: obj=", "x")]
)
def test_an_endless_line_is_refused_at_the_limit(monkeypatch, start, filler):
    def endless(_path):
        yield start
        yield from [filler * 100] * 110
        pytest.fail("it read past the limit")

    monkeypatch.setattr(files, "LONGEST_ROW", 10_000)
    monkeypatch.setattr(files, "text_chunks", endless)
    with pytest.raises(TraceError, match="line 1: the line or object is longer than"):
        read_trace("-")


UNDER_A_CAP = """
import resource, sys
from unified_cache.tools.cli import main
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]) << 20,) * 2)
main(["replay", sys.argv[2]])
"""
TOO_MANY = "the line or object has over 2,097,152 lists, objects and strings."


@pytest.mark.parametrize(
    ("start", "filler", "cap", "cause"),
    [
        ('{"hash_ids": [', "[],", 500, TOO_MANY),
        ("[[", "{},", 500, TOO_MANY),
        ('{"a": [', '"ab",', 500, TOO_MANY),
        ('{"body": "[', "[],", 500, TOO_MANY),
        ('{"a": [', "0.5,", 300, "there is not enough memory to read it."),
    ],
)
def test_100_mib_of_small_values_is_refused_under_a_memory_cap(tmp_path, start, filler, cap, cause):
    end = '0]"}' if "body" in start else "0]}"
    (path := tmp_path / "file").write_text(start + filler * ((100 << 20) // len(filler)) + end)
    done = run(sys.executable, "-c", UNDER_A_CAP, str(cap), path)
    path.unlink()
    assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_a_line_just_within_the_limit_is_read_under_that_cap(tmp_path):
    more = b"[]," * (files.MOST_PARTS - 10)
    (path := tmp_path / "file").write_bytes(plus(b'"more": [%s0]' % more) + b"\n[1]")
    done = run(sys.executable, "-c", UNDER_A_CAP, "500", path)
    assert "line 2, item 1: expected a JSON object" in done.stderr


@pytest.mark.parametrize("chunk", [5, files.CHUNK])
@pytest.mark.parametrize("shape", [lines, json.dumps])
def test_the_limit_on_parts_is_for_each_object(tmp_path, monkeypatch, shape, chunk):
    monkeypatch.setattr(files, "CHUNK", chunk)
    monkeypatch.setattr(files, "MOST_PARTS", 50)
    at_the_limit = {**row(600, 5, [7, 8]), "more": [[]] * 43}
    assert len(read(tmp_path, shape([at_the_limit] * 20))) == 20
    with pytest.raises(TraceError, match=r"(line|item) 3: the line or object has over 50 lists"):
        read(tmp_path, shape([at_the_limit] * 2 + [{**at_the_limit, "more": [[]] * 44}]))


def test_a_gzip_bomb_is_refused(tmp_path):
    with pytest.raises(TraceError, match="unpacks to over 200 times its size"):
        read(tmp_path, gzip.compress(b"\n" * (1 << 22)) * 1000)


@pytest.mark.parametrize("origin", [0, 10], ids=["own clock", "conversation's clock"])
def test_sub_agents_take_their_turn_by_time(tmp_path, origin):
    inner = agent(10, turn(origin, [5]), turn(origin + 7, [5, 6, 7]))
    found = read(tmp_path, lines([weka(turn(0, [1, 2]), inner, turn(12, [1, 2, 3, 4]))]))
    flat = [turn(0, [1, 2]), turn(0, [5]), turn(0, [1, 2, 3, 4]), turn(0, [5, 6, 7])]
    rows = [row(each["in"], each["out"], each["hash_ids"]) for each in flat]
    assert as_played(found) == as_played(read(tmp_path, lines(rows), block_size=64))


@pytest.mark.parametrize(("scope", "hits"), [("local", [0, 0, 131]), ("global", [0, 128, 131])])
def test_a_folder_of_conversations(tmp_path, scope, hits):
    one = weka(turn(0, [1, 2]), turn(9, [1, 2, 3]), hash_id_scope=scope)
    other = weka({**turn("4", ["1", "2"]), "in": "129", "out": 100}, hash_id_scope=scope)
    (folder := tmp_path / "traces").mkdir()
    (folder / "a.json").write_text(json.dumps(one, indent=1), "utf-16")
    (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(other).encode()))
    for stray in ("README.md", "._a.json"):
        (folder / stray).write_text("not a trace")
    trace = read_trace(folder)
    assert [record.input_length for record in trace.records] == [131, 129, 195]
    assert Workload(trace, "none").ceilings(64) == [hit // 64 * 64 for hit in hits]
    for joined in (lines([one, other]), json.dumps([one, other])):
        assert as_played(read(tmp_path, joined)) == as_played(trace)


SHAPES = {
    "lines": lines,
    "array": json.dumps,
    "one object": lambda rows: json.dumps(
        weka(*(turn(each["timestamp"], each["hash_ids"]) for each in rows))
    ),
}


def shuffled(count):
    times = random.Random(0).sample(range(count), count)
    return [{"timestamp": at, **row(1500, 9, [0, at + 1, at + 2])} for at in times]


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_trace_is_ten_times_the_work(tmp_path, monkeypatch, shape):
    def work(count):
        content, calls, parsed = SHAPES[shape](shuffled(count)), [], []

        def decode(text, at):
            end = len(text)
            try:
                value, end = json.JSONDecoder().raw_decode(text, at)
                return value, end
            finally:
                parsed.append(end - at)

        monkeypatch.setattr(files._DECODER, "raw_decode", decode)
        sys.setprofile(lambda *_: calls.append(None))
        try:
            Workload(read(tmp_path, content)).ceilings(64)
        finally:
            sys.setprofile(None)
        assert len(content) / 2 < sum(parsed) < 3 * len(content)
        return len(calls)

    monkeypatch.setattr(files, "CHUNK", 1024)
    assert work(1000) < 11 * work(100)


@pytest.mark.parametrize("shape", ["lines", "array"])
def test_blocks_that_repeat_take_no_memory(tmp_path, shape):
    def peak(count):
        rows = [row(512_000, 1, list(range(1000, 2000)))] * count
        (path := tmp_path / "file").write_text(SHAPES[shape](rows))
        tracemalloc.start()
        try:
            assert Workload(trace := read_trace(path)) and trace.distinct_blocks == 1000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) - peak(30) < 270 * 1000  # under a byte for each further id


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2026-01-05 10:00:00,374,44\n", "no prefixes"),
        ('Monday\r\n\r\n"Model";"Request tokens"\r\n"a";"1.200"\r\n', "no prefixes"),
        ("input_len\toutput_len\ntokens\ttokens\n12\t3", "no prefixes"),
        ('{"input_length": 12, "output_length": 3}', "no prefixes"),
        ('[{"prompt_tokens": 12, "completion_tokens": 3}]', "no prefixes"),
        ('input_length,output_length,hash_ids\n12,3,"[1]"\n', "Export it as JSON lines"),
    ],
)
def test_the_owner_of_a_table_is_told_what_it_lacks(tmp_path, content, advice):
    with pytest.raises(TraceError, match=advice):
        read(tmp_path, content)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
