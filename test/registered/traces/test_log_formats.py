"""The same traffic, logged by each API, server and benchmark, plays as its chat requests do."""

import copy
import gzip
import json
import re
import sys
from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import logs
from support.inputs.logs import CALLS, SYSTEM
from support.inputs.sglang_logs import log_lines, metrics_lines, request, result, serve
from support.inputs.traces import as_played
from unified_cache.tools.cli import main
from unified_cache.traces import fields, files, server_output
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import TraceError
from unified_cache.traces.workload import Workload

register_cpu_ci(est_time=15, suite="unit")

BLOCK = 8
both_forms = pytest.mark.parametrize("form", ["json", "text"])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return logs.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def text_of(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def save(path, rows):
    path.write_text(text_of(rows), "utf-8")
    return path


@pytest.fixture
def read(tmp_path, tokenizer):
    return lambda rows, tokenizer=tokenizer: read_trace(
        save(tmp_path / "log", rows), BLOCK, tokenizer=tokenizer
    )


@pytest.fixture
def clean(read):
    return as_played(read(map(logs.chat, CALLS)))


def lengths(trace):
    return [(record.input_length, record.output_length) for record in trace.records]


def counted(trace):
    """The count of each kind of warning."""
    found = (re.search(r": (.*) \(([\d,]+) such in all\)", warning) for warning in trace.warnings)
    return {each[1]: int(each[2].replace(",", "")) for each in found}


@cache
def server_log(form, level=3):
    return log_lines(lambda logger: [serve(logger, call) for call in CALLS], form, level)


def metrics(**options):
    pairs = [(request(rid=call.id, input_ids=call.ids), result(call)) for call in CALLS]
    return metrics_lines(pairs, **options)


def lmcache(call):
    # The tokenizer adds an end token to plain text.
    text = {"input": call.text[:-1], "output": json.dumps(["x" * (call.output - 4)])}
    return {"timestamp": call.time * 10**6, **text, "session_id": str(call.session)}


FORMATS = {
    "anthropic": lambda: map(logs.anthropic, CALLS),
    "responses": lambda: map(logs.responses, CALLS),
    "chained responses": lambda: [logs.responses(call, chained=True) for call in CALLS[::-1]],
    "sglang json": lambda: server_log("json"),
    "sglang text": lambda: server_log("text"),
    "sglang metrics": metrics,
    "lmcache": lambda: map(lmcache, CALLS[::-1]),
    "dynamo": lambda: [logs.dynamo(call, BLOCK) for call in CALLS[::-1]],
    "aiperf inputs": lambda: json.dumps(logs.aiperf_inputs(CALLS), indent=1).split("\n"),
    "aiperf raw": lambda: map(logs.aiperf_raw, CALLS[::-1]),
}
SAVINGS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_plays_the_same_however_it_is_saved(tmp_path, tokenizer, clean, name):
    text, file = text_of(FORMATS[name]()), tmp_path / "saved"
    for saving, encode in SAVINGS.items():
        file.write_bytes(encode(text))
        trace = read_trace(file, BLOCK, tokenizer=tokenizer)
        assert as_played(trace) == clean, saving
        assert counted(trace) == ({"no usage or response": 6} if "inputs" in name else {}), saving


@pytest.mark.parametrize("name", [name for name in FORMATS if "inputs" not in name])
def test_files_may_come_in_any_order(tmp_path, tokenizer, clean, name):
    rows, folder = list(FORMATS[name]()), tmp_path / "rotated"
    folder.mkdir()
    half = len(rows) // 2 - 1  # between the events of one request
    paths = [save(folder / "a.log", rows[half:]), save(folder / "a.log.2026-05-01_13", rows[:half])]
    for given in (folder, paths, paths[::-1], [*paths, folder], folder / "a.*"):
        trace = read_trace(given, BLOCK, tokenizer=tokenizer)
        assert (as_played(trace), trace.warnings) == (clean, [])


def test_the_command_takes_several_paths(tmp_path):
    paths = [str(save(tmp_path / f"{call.id}.jsonl", [logs.dynamo(call, 64)])) for call in CALLS]
    flags = ["--only", "unified-cache", "--shape", "full", "--json"]
    done = CliRunner().invoke(main, ["replay", *paths, *flags], catch_exceptions=False)
    assert json.loads(done.stdout)["trace"]["prompt_tokens"] == sum(len(c.ids) for c in CALLS)
    done = CliRunner().invoke(main, ["replay", *paths, "gone.log", "lost.log"])
    assert "gone.log: cannot be read: No such file or directory. Nor can lost.log." in done.stderr


def test_a_folder_of_a_server_or_of_aiperf(tmp_path, tokenizer, clean):
    (folder := tmp_path / "folder").mkdir()
    steps = [
        ("host_0.log", server_log("json"), {}),
        ("router.log", ["Started."], {"a log with no request in it": 1}),
        ("sglang-request-metrics-1.log", metrics(), {"an event that was read before": 6}),
        ("inputs.json", FORMATS["aiperf inputs"](), {"another kind of file in the folder": 3}),
        ("profile_export_aiperf.json", ["{}"], {"another kind of file in the folder": 4}),
        (
            "profile_export_raw.jsonl",
            FORMATS["aiperf raw"](),
            {"another kind of file in the folder": 5},
        ),
    ]
    for name, rows, warnings in steps:
        save(folder / name, rows)
        trace = read_trace(folder, BLOCK, tokenizer=tokenizer)
        assert as_played(trace) == clean, name
        assert warnings.items() <= counted(trace).items(), name


# SGLang's logs

OTHER_OUTPUT = [
    "Loading shards:  50%|█████     | 1/2\rLoading shards: 100%",
    "[2026-05-01 13:00:00 TP0] Prefill batch, #new-seq: 1, #cached-token: 0",
    '[2026-05-01 13:00:00] {"timestamp": "2026-05-01T13:00:00", "event": "scheduler.status"}',
    '[2026-05-01 13:00:01] INFO:     127.0.0.1:5000 - "POST /generate HTTP/1.1" 200 OK',
]


@both_forms
@pytest.mark.parametrize("chunk", [7, files.CHUNK])
@pytest.mark.parametrize("prefix", ["", "sglang-1  | ", "[pod/a] 2026-05-01T11:00:00.1Z \x1b[0m"])
def test_requests_among_other_output(read, clean, monkeypatch, form, chunk, prefix):
    monkeypatch.setattr(files, "CHUNK", chunk)
    mixed = [line for record in server_log(form) for line in (*OTHER_OUTPUT, prefix + record)]
    trace = read(mixed, tokenizer=None)
    assert as_played(trace) == clean
    assert counted(trace) == {"a line that records no request": 5 * 18}
    assert [record.place.line for record in trace.records] == list(range(12, 6 * 18, 18))


def test_other_output_may_be_json(read, clean):
    trace = read([{"level": "info", "message": "Started."}, *server_log("json")])
    assert (as_played(trace), counted(trace)) == (clean, {"a line that records no request": 1})


@both_forms
@pytest.mark.parametrize("kept", ["finished", "without prefix"])
def test_a_filtered_log(read, clean, form, kept):
    lines = server_log(form)
    lines = lines[2::3] if kept == "finished" else [line.partition("] ")[2] for line in lines]
    trace = read(lines)
    assert (as_played(trace), trace.warnings) == (clean, [])


@both_forms
@pytest.mark.parametrize("samples", [1, 3])
def test_batches_and_samples(read, clean, form, samples):
    def write(logger):
        for calls in (CALLS[:1], CALLS[1:4], CALLS[4:]):
            prompts = [call.ids for call in calls]
            batch = request(input_ids=prompts, sampling_params={"n": samples})
            logger.log_received_request(batch)
            for number, call in reversed(list(enumerate(calls))):
                ends = [result(call)] * samples
                if samples > 1:
                    no_output = {"type": "length", "length": 0}
                    ends.insert(0, result(call, completion_tokens=0, finish_reason=no_output))
                for end in ends:
                    one = copy.copy(batch[number])
                    if samples > 1:
                        one.regenerate_rid()
                    logger.log_finished_request(one, end)

    trace = read(log_lines(write, form))
    assert (as_played(trace), trace.warnings) == (clean, [])


@both_forms
def test_prompts_that_are_text(read, clean, form):
    lines = log_lines(lambda logger: [serve(logger, c, text=c.text[:-1]) for c in CALLS], form)
    assert as_played(read(lines)) == clean
    with pytest.raises(TraceError, match=r"line 2: this request has text\. Give --tokenizer"):
        read(lines, tokenizer=None)


@both_forms
def test_requests_that_are_not_traffic_or_do_not_end(read, form):
    def write(logger):
        serve(
            logger,
            replace(CALLS[0], session=9),
            text="The capital city of France is",
            sampling_params={"max_new_tokens": 8},
        )
        logger.log_received_request(request(rid="HEALTH_CHECK_1", input_ids=[0]))
        for call, output in zip(CALLS, (0, 4, None), strict=False):
            logger.log_received_request(served := request(input_ids=call.ids))
            if output is not None:
                end = result(call, completion_tokens=output, finish_reason={"type": "abort"})
                logger.log_finished_request(served, end)

    trace = read(log_lines(write, form), tokenizer=None)
    assert lengths(trace) == [(len(CALLS[1].ids), 4), (len(CALLS[2].ids), 1)]
    assert counted(trace) == {
        "an event of a health check or the warm-up": 3,
        "a request that was aborted before any output": 1,
        "a request whose end is not in the log": 1,
    }


@both_forms
def test_a_request_that_was_too_long_for_the_server(read, clean, form):
    (line,) = log_lines(lambda log: log.log_received_request(request(input_ids=[1] * 999)), form)
    trace = read([re.sub(r"\d{4}-\d\d-\d\d", "2020-01-01", line), *server_log(form)])
    assert as_played(trace) == clean
    assert counted(trace) == {"a request with no end, and longer than all that have one": 1}


def test_equal_requests_for_samples_are_paired_one_to_one(read):
    batch = request(input_ids=CALLS[0].ids, sampling_params={"n": 2})
    ends = [(copy.copy(batch[0]), result(call)) for call in CALLS[:4]]
    received = log_lines(lambda log: [log.log_received_request(batch) for _ in range(2)])
    trace = read([*metrics_lines(ends), *received])
    assert (len(trace), trace.warnings) == (2, [])


@both_forms
def test_a_client_may_use_an_id_again(read, clean, form):
    calls = [replace(call, session=0, turn=0) for call in CALLS]
    assert as_played(read(log_lines(lambda log: [serve(log, c) for c in calls], form))) == clean


@both_forms
def test_salts_media_and_sessions(read, form):
    more = [{"cache_salt": "a"}, {"image_data": "a.png"}, {"session_params": {"id": "a"}}]
    calls = zip(CALLS, more, strict=False)
    ids = CALLS[0].ids
    trace = read(log_lines(lambda log: [serve(log, c, input_ids=ids, **m) for c, m in calls], form))
    assert Workload(trace).ceilings(1) == [0, 0, len(ids) - 1]
    assert counted(trace) == {"images and other media": 1, "a request with session_params": 1}


def test_streamed_requests_keep_their_place_in_the_metrics(read, clean):
    def pair(call):
        streamed = {} if call.session else {"response_sent_to_client_ts": None}
        return request(input_ids=call.ids), result(call, **streamed)

    trace = read(metrics_lines(map(pair, CALLS)))
    assert (as_played(trace), trace.warnings) == (clean, [])


@both_forms
@pytest.mark.parametrize(
    ("level", "prompt", "cause"),
    [
        (0, {"input_ids": [1]}, "left the prompt out of this record"),
        (1, {"text": "a"}, "left the prompt out of this record"),
        (2, {"input_ids": [1] * 2049}, "cut this prompt short"),
        (2, {"text": "it's " * 500}, "cut this prompt short"),
    ],
)
def test_a_prompt_that_is_not_whole_is_refused(read, form, level, prompt, cause):
    lines = log_lines(lambda logger: serve(logger, CALLS[0], **prompt), form, level)
    with pytest.raises(TraceError, match=f"log, line 2: SGLang {cause}.*--log-requests-level 3"):
        read(lines)


@both_forms
def test_short_prompts_are_whole_at_the_default_level(read, clean, form):
    assert as_played(read(server_log(form, level=2))) == clean


def test_metrics_without_prompts_are_refused(read):
    with pytest.raises(TraceError, match=r"line 1: SGLang left .*--log-requests-level 3"):
        read(metrics(skipped={"text", "input_ids"}))


@both_forms
def test_damaged_records(read, form):
    *whole, last = server_log(form)
    for end in range(120, len(last), 53):
        assert counted(read([*whole, last[:end], "Restarted."], tokenizer=None)) == {
            "a record that is cut short or damaged": 1,
            "a line that records no request": 1,
            "a request whose end is not in the log": 1,
        }
    with pytest.raises(TraceError, match=r"this record is cut short or damaged \(1[28] of 18 are"):
        read([line[:150] for line in server_log(form)])
    with pytest.raises(TraceError, match="line 1: only the events of the OpenAI API are here"):
        read(server_log(form)[::3])


def test_the_text_format_holds_any_python_value():
    text = (
        "obj=A(a=<B.C: 1>, b=(1, -2.5), c={3}, d=E(f=b'g'), h=array('q', [1]), i={1: None}), j=[]"
    )
    values = {"a": "<B.C: 1>", "b": [1, -2.5], "c": [3], "d": {"f": "g"}, "h": ["q", [1]]}
    assert server_output.keywords(text, 0) == {"obj": {**values, "i": {"1": None}}, "j": []}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Finish: obj=" + "(" * 1500, "nested too deep"),
        ("Finish: obj=[" + "(), " * 2500, "over 2,000 lists, objects and strings"),
        ("Started.\n" * 2500, "Nor has it any line of SGLang's --log-requests"),
    ],
    ids=["depth", "parts", "other output"],
)
def test_the_limits_hold_for_a_servers_output(read, monkeypatch, line, cause):
    monkeypatch.setattr(files, "MOST_PARTS", 2000)
    monkeypatch.setattr(files, "LONGEST_ROW", 20_000)
    with pytest.raises(TraceError, match=f"line 1: .*{cause}"):
        read([line, *server_log("text")])


# Anthropic messages and Responses


def tokens_of(read, request, **options):
    trace = read([{"model": "m", **request, "usage": {"output_tokens": 1}}], **options)
    return trace.records[0].input_length, counted(trace)


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


HI, HASH = {"role": "user", "content": "Hi"}, "0" * 16
IMAGE = {"type": "image", "source": {"type": "url", "url": "a.png"}}
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, text("Yes")]}
REASONED = [{"type": "reasoning", "summary": [text("Hm")]}, {"role": "assistant", "content": "Yes"}]
TOOLS = [{"name": name, "input_schema": {}} for name in "ab"]
RENDERINGS = {
    "blocks": (
        {"system": [text("a"), text("b")], "messages": [user(text("c"), text("d"))]},
        "<system>a\nb<user>c d",
        None,
    ),
    "a prefill": (
        {"system": "a", "messages": [HI, {"role": "assistant", "content": "{"}]},
        "<system>a<user>Hi<user>{",
        None,
    ),
    "one tool": (
        {"messages": [HI], "tools": TOOLS, "tool_choice": {"type": "tool", "name": "b"}},
        "[b]<user>Hi",
        None,
    ),
    "no tool": (
        {"messages": [HI], "tools": TOOLS, "tool_choice": {"type": "none"}},
        "<user>Hi",
        None,
    ),
    "an image in a result": (
        {"messages": [user({"type": "tool_result", "content": [text("a"), IMAGE]}, text("b"))]},
        f"<tool>a {HASH}<user>b",
        "images and other media",
    ),
    "a document": (
        {"messages": [user({"type": "document", "source": {}})]},
        f"<user>{HASH}",
        'content of type "document"',
    ),
    "a server tool": (
        {"messages": [HI], "tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        "<user>Hi",
        'a tool of type "web_fetch_20250910"',
    ),
    "thinking": (
        {"messages": [THOUGHT, HI], "thinking": {"type": "enabled", "budget_tokens": 2000}},
        "<assistant>Yes<user>Hi",
        "a thinking block",
    ),
    "an input that is text": ({"input": "Hi"}, "<user>Hi", None),
    "reasoning": (
        {"input": [*REASONED, HI]},
        "<assistant>Yes<user>Hi",
        'a message with "reasoning_content"',
    ),
    "sealed reasoning": (
        {"input": [{"type": "reasoning", "encrypted_content": "x"}, HI]},
        "<user>Hi",
        "a reasoning item with no text",
    ),
    "a hosted tool's call": (
        {"input": [{"type": "web_search_call", "id": "a"}, HI]},
        "<user>Hi",
        'an input item of type "web_search_call"',
    ),
    "a file": (
        {"input": [user(text("a", "input_text"), {"type": "input_file", "file_id": "b"})]},
        f"<user>a {HASH}",
        'content of type "input_file"',
    ),
    "a stored conversation": (
        {"input": "Hi", "conversation": "a"},
        "<user>Hi",
        "the field conversation",
    ),
}


@pytest.mark.parametrize("name", RENDERINGS)
def test_content_is_rendered_or_counted(read, name):
    sent, prompt, warning = RENDERINGS[name]
    assert tokens_of(read, sent) == (len(prompt + "<assistant>"), {warning: 1} if warning else {})


@pytest.mark.parametrize("sent", [{"messages": [THOUGHT, HI]}, {"input": [*REASONED, HI]}])
def test_thinking_reaches_a_template_that_has_a_place_for_it(read, tmp_path, sent):
    template = logs.TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    found = tokens_of(read, sent, tokenizer=logs.save_tokenizer(tmp_path / "thinks", template))
    assert found == (len("<assistant>HmYes<user>Hi<assistant>"), {})


def test_thinking_is_switched_and_wrapped_for_a_model_that_sglang_knows(read, tmp_path):
    switch = "{% if enable_thinking is defined and enable_thinking is false %}</think>{% endif %}"
    qwen = logs.save_tokenizer(tmp_path / "qwen", logs.TEMPLATE + switch)
    sent = {"messages": [THOUGHT, HI], "thinking": {"type": "disabled"}}
    prompt = "<assistant><think>Hm\n</think> Yes<user>Hi<assistant></think>"
    assert tokens_of(read, sent, tokenizer=qwen) == (len(prompt), {})


def test_streams_of_both_apis(read, clean):
    def anthropic(call):
        start = {"type": "message_start", "message": {"usage": {"output_tokens": 1}}}
        delta = {"type": "content_block_delta", "delta": text(call.reply["content"], "text_delta")}
        return {**logs.anthropic(call), "response": logs.as_events([start, delta])}

    def responses(call):
        row = logs.responses(call, chained=True)
        events = [{"type": "response.output_text.delta", "delta": "Re"}]
        events.append({"type": "response.completed", "response": row["response"]})
        return {**row, "response": events}

    for write in (anthropic, responses):
        assert as_played(read(map(write, CALLS))) == clean


def test_a_chain_whose_start_or_reply_is_missing(read):
    first, second, third = ({**logs.responses(c, chained=True), "time": 0} for c in CALLS[::2])
    other = {"model": "m", "input": "Hi", "output_tokens": 2, "time": 0}
    trace = read([third, second, other])
    assert [record.place.line for record in trace.records] == [2, 1, 3]
    lost = len(CALLS[2].ids) - trace.records[0].input_length
    assert trace.records[1].input_length == len(CALLS[4].ids) - lost < len(CALLS[4].ids)
    assert counted(trace) == {"a previous_response_id that is not in the log": 1}
    del first["response"]["output"]
    assert counted(read([first, second])) == {
        "a previous_response_id whose output is not in the log": 1
    }


def test_a_chain_may_be_long_or_a_circle(read):
    def link(number):
        sent = {"input": [], "instructions": "a", "previous_response_id": str((number - 1) % 1100)}
        return {"request": sent, "response": {"id": str(number), "output_tokens": 1}}

    trace = read(map(link, reversed(range(1100))))
    assert len(trace) == 1100
    assert counted(trace)["a previous_response_id that is not in the log"] == 1


# Dynamo and AIPerf


def test_dynamos_other_events(read, clean):
    payloads = [logs.dynamo_event("request_payload", payload=logs.chat(call)) for call in CALLS]
    others = [logs.dynamo_event(kind) for kind in ("tool_end", "tool_end", "request_end")]
    ends = [logs.dynamo(call, BLOCK)["event"] for call in CALLS]
    for options in ({}, {"tokenizer": None}):
        trace = read([*payloads, *others, *ends], **options)
        assert as_played(trace) == clean
        assert counted(trace) == {
            'an event of type "tool_end"': 2,
            "a request_end event with no replay hashes": 1,
            "a request_payload event": 6,
        }
    assert as_played(read([*payloads, *others])) == clean
    with pytest.raises(TraceError, match="line 1: no request has hashes, and this one has text"):
        read(payloads, tokenizer=None)


def talks():
    """AIPerf's sessions call no tools."""
    for call in CALLS:
        turns = [
            {"role": "assistant" if at % 2 else "user", "content": each["content"]}
            for at, each in enumerate(call.messages)
        ]
        yield replace(call, messages=turns)


@pytest.mark.parametrize("kept", [1, 2], ids=["the new turn", "with the last reply"])
def test_aiperf_payloads_that_lack_their_history(read, kept):
    def new_turn(call):
        return logs.chat_request(replace(call, messages=call.messages[-kept:]))

    calls = list(talks())
    whole = read(map(logs.chat, calls))
    raw = read(logs.aiperf_raw(call, new_turn) for call in calls[::-1])
    inputs = read([logs.aiperf_inputs(calls, new_turn)])
    for trace in (raw, inputs):
        assert as_played(trace) == as_played(whole)
        assert counted(trace)["a payload with only its new turn"] == 4


def test_aiperfs_failed_and_independent_requests(read):
    def alone(call):
        return {"messages": [{"role": "user", "content": SYSTEM}]}

    first, second, third = (logs.aiperf_raw(call, alone) for call in CALLS[::2])
    tokens = len(f"<user>{SYSTEM}<assistant>")
    usage = {"prompt_tokens": tokens, "completion_tokens": 3}
    trace = read([first, {**second, "responses": [{"text": json.dumps({"usage": usage})}]}])
    assert (lengths(trace), trace.warnings) == ([(tokens, CALLS[0].output), (tokens, 3)], [])
    assert counted(read([first, {**second, "status": 503}, third])) == {
        "a request that failed": 1,
        "a turn whose earlier turns are not in the log": 1,
    }


BAD = {
    "SGLang refuses this Anthropic request: messages.0.content.0.tool_use.id: Field required": {
        "messages": [user({"type": "tool_use", "name": "a"})]
    },
    "SGLang refuses this Responses request: messages.0": {"input": [{"role": "cat"}]},
    "tools must be a list": {"system": "a", "messages": [HI], "tools": 3},
    "input must be a list": {"previous_response_id": "a", "input": 3},
    'schema is "dynamo.request.trace.v2"': {"schema": "dynamo.request.trace.v2"},
    "the field input_length is missing": logs.dynamo_event("request_end", request={"replay": {}}),
    "a request_end event with no replay hashes": logs.dynamo_event("request_end"),
    "the field out is missing": {"event": "request.finished", "obj": {}},
    "request_parameters must be an object": {"request_parameters": "{"},
    "--export-level raw": {"metadata": {"request_start_ns": 1}, "metrics": {}},
    "session 1, payload 1: there is no request with": {"data": [{"payloads": [{"query": "a"}]}]},
    "payload 2: the prompt has over": {
        "data": [{"payloads": [{"messages": [HI], "max_tokens": fields.LONGEST_TEXT}] * 2}]
    },
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_record_is_named_with_its_cause(read, cause):
    with pytest.raises(TraceError, match=f"log, line 1[:,].*{re.escape(cause)}"):
        read([BAD[cause]])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
