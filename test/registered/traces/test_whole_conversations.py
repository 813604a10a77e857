"""Data sets of whole conversations, logs that look like them, and LiteLLM's spend logs."""

import json
import re
import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.inputs import logs
from support.inputs.logs import CALLS
from support.inputs.traces import as_played, write_trace
from unified_cache.tools.cli import main
from unified_cache.traces.reader import read_trace
from unified_cache.traces.trace import TraceError

register_cpu_ci(est_time=5, suite="unit")

SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return logs.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(rows, **options):
        return read_trace(write_trace(tmp_path, rows), 4, tokenizer=tokenizer, **options)

    return read


def talk(name, turns):
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{name} asks question {turn}."})
        messages.append({"role": "assistant", "content": f"Answer {turn} for {name}" + "!" * turn})
    return messages


def requests(*turns):
    """A plain log of those turns, each given as a name and a count from 1."""
    for name, count in turns:
        *prompt, reply = talk(name, count)
        yield {"request": {"messages": prompt}, "response": {"choices": [{"message": reply}]}}


def sharegpt(messages):
    return [{"from": SPEAKERS[each["role"]], "value": each["content"]} for each in messages]


FORMS = {
    "OpenAI": lambda messages: {"messages": messages},
    "in a string": lambda messages: {"messages": json.dumps(messages)},
    "with a time": lambda messages: {"messages": messages, "created_at": 100 - len(messages)},
    "ShareGPT": lambda messages: {"id": "a", "conversations": sharegpt(messages)},
    "system column": lambda each: {"system": "Be brief.", "conversations": sharegpt(each[1:])},
    "speakers": lambda messages: {"messages": sharegpt(messages)},
    "roles in capitals": lambda messages: {
        "messages": [{**each, "role": f"{each['role'].title()} "} for each in messages]
    },
    "roles": lambda messages: {"conversation": messages},
}


@pytest.mark.parametrize("form", FORMS)
def test_conversations_take_turns(read, form):
    trace = read(map(FORMS[form], [talk("Al", 3), talk("Bo", 2)]))
    expected = read(requests(("Al", 1), ("Bo", 1), ("Al", 2), ("Bo", 2), ("Al", 3)))
    assert as_played(trace) == as_played(expected)
    (warning,) = trace.warnings
    assert "line 1: a whole conversation (2 such in all). It is played turn by turn" in warning


def test_a_conversation_opens_when_another_ends(read):
    rows = [{"messages": talk(*each)} for each in (("Al", 3), ("Bo", 1), ("Cy", 2))]
    expected = requests(("Al", 1), ("Bo", 1), ("Al", 2), ("Cy", 1), ("Al", 3), ("Cy", 2))
    assert as_played(read(rows, open_conversations=2)) == as_played(read(expected))


def test_replay_hits_each_earlier_turn_though_all_could_be_in_flight(tmp_path, tokenizer):
    rows = [{"conversations": sharegpt(talk(name, 3))} for name in ("Al", "Bo")]
    (path := tmp_path / "set.json").write_text(json.dumps(rows, indent=2))
    flags = "--shape full --page 1 --block-size 1 --stitch output --conversations 1 --json"
    result = CliRunner().invoke(
        main, ["replay", str(path), "--tokenizer", tokenizer, *flags.split()]
    )
    found = json.loads(result.stdout)
    assert (found["trace"]["requests"], found["ceiling"]["hit_rate"] > 0.5) == (6, True)
    assert [cache["recomputed_tokens"] for cache in found["caches"].values()] == [0, 0]


TURNS = [("Al", 1), ("Al", 2), ("Bo", 1), ("Al", 3), ("Bo", 2), ("Bo", 2)]


@pytest.mark.parametrize(
    "turns", [TURNS, TURNS[::-1], TURNS[1:]], ids=["oldest first", "newest first", "begun late"]
)
def test_a_log_that_appends_each_reply_is_not_doubled(read, turns):
    trace = read({"messages": talk(*turn)} for turn in turns)
    assert as_played(trace) == as_played(read(requests(*turns)))
    (warning,) = trace.warnings
    assert "Those turns are not played again" in warning


@pytest.mark.parametrize("rewritten", [0, -1], ids=["system prompt", "reply"])
def test_nor_is_one_whose_client_rewrites_a_message(read, rewritten):
    rows = [talk(*turn) for turn in TURNS]
    for number, messages in enumerate(rows):
        messages[rewritten]["content"] += f" It is {number} o'clock."
    assert len(read({"messages": messages} for messages in rows)) == len(TURNS)


def test_examples_that_every_row_repeats_are_played_once(read):
    rows = [{"messages": talk("Example", 2) + talk(name, 1)[1:]} for name in ("Al", "Bo", "Cy")]
    assert len(read(rows)) == 2 + 3


@pytest.mark.parametrize(
    "row",
    [
        {"messages": talk("Al", 3)[:-1]},
        {"messages": talk("Al", 3), "max_tokens": 9},
        {"messages": talk("Al", 3), "continue_final_message": True},
        {"messages": talk("Al", 3), "usage": {"completion_tokens": 9}},
        {"messages": talk("Al", 3), "response": "And so on."},
        {"body": {"messages": talk("Al", 3)}},
    ],
)
def test_a_request_with_a_history_stays_one_request(read, row):
    assert len(read([row])) == 1


def test_each_call_of_a_tool_is_a_turn(read):
    def whole(call):
        request = logs.chat_request(call)
        return {**request, "messages": [*request["messages"], call.reply]}

    played = read(map(whole, CALLS[-2:])).records
    assert [record.input_length for record in played] == [len(call.ids) for call in CALLS]


def test_the_ragged_ends_of_sharegpt(read):
    greeting, (_, question, answer) = {"from": "gpt", "value": "Hi"}, sharegpt(talk("Al", 1))
    rows = [[], [greeting], [greeting, question, answer, answer, question]]
    trace = read({"conversations": messages} for messages in rows)
    assert [record.output_length for record in trace.records] == [2 * len(answer["value"]), 1]
    assert "line 1: a conversation in which no user speaks (2 such in all)" in trace.warnings[0]
    assert "line 3, turn 2: no usage or response" in trace.warnings[1]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"from": "cat", "value": "Meow"}, 'from is "cat". Give one of: human'),
        ({"from": "human", "text": "Hi"}, "the field value is missing"),
        ("Hi", "must be an object with a role"),
    ],
)
def test_a_bad_message_is_named(read, message, cause):
    with pytest.raises(TraceError, match=f"line 1.*: .*{re.escape(cause)}"):
        read([{"conversations": [message]}])


def spend(call, encode=json.dumps, **changes):
    return {
        "call_type": "acompletion",
        "startTime": f"2026-01-05 10:00:{call.time - logs.START:02}.5",
        "prompt_tokens": len(call.ids),
        "completion_tokens": call.output,
        "cache_hit": "None",
        "status": "success",
        "messages": encode({}),
        "response": encode({}),
        "proxy_server_request": encode(logs.chat_request(call)),
        **changes,
    }


@pytest.mark.parametrize("encode", [json.dumps, dict])
def test_a_spend_log_is_played_as_its_requests(read, encode):
    trace = read(spend(call, encode) for call in CALLS[::-1])
    assert (as_played(trace), trace.warnings) == (as_played(read(map(logs.chat, CALLS))), [])


def says(text):
    return {"proxy_server_request": {"messages": [{"role": "user", "content": text}]}}


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"status": "failure"}, "a request that failed"),
        ({"cache_hit": "True"}, "LiteLLM's own cache answered"),
        ({"call_type": "aembedding"}, 'a call of type "aembedding"'),
        ({"proxy_server_request": "{}"}, "store_prompts_in_spend_logs"),
        (says("redacted-by-litellm"), "turn_off_message_logging"),
    ],
)
def test_what_a_spend_log_has_no_prompt_for_is_counted(read, changes, kind):
    trace = read([spend(CALLS[0], **changes), spend(CALLS[1])])
    assert (len(trace), kind in trace.warnings[0]) == (1, True)
    with pytest.raises(TraceError, match=f"there is no request in it.*{kind}"):
        read([spend(CALLS[0], **changes)])


def test_rows_that_end_without_a_reply_draw_a_hint_unless_they_are_a_log(read):
    def has_hint(*turns):
        trace = read({"messages": talk(*each)[:-1]} for each in turns)
        return any("To play its turns, end it with a reply" in each for each in trace.warnings)

    assert has_hint(("Al", 3), ("Bo", 2))
    assert not has_hint(("Al", 1), ("Al", 2), ("Al", 3))


@pytest.mark.parametrize(("limit", "warns"), [(3, True), (4, False), (None, False)])
def test_a_limit_that_leaves_only_first_turns_draws_a_warning(read, limit, warns):
    trace = read(({"messages": talk(name, 2)} for name in "ABC"), limit=limit)
    assert any("are all first turns" in each for each in trace.warnings) == warns


@pytest.mark.parametrize("mark", ["litellm_truncated skipped", "litellm_truncated", "truncated"])
def test_a_prompt_that_litellm_cut_is_refused(read, mark):
    row = spend(CALLS[0], **says(f"Once... ({mark} 9000 chars) ...the end."))
    with pytest.raises(TraceError, match=r"line 1: LiteLLM cut .* MAX_STRING_LENGTH_PROMPT_IN_DB"):
        read([row])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
