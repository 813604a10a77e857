"""The same small traffic as each kind of log, and a tokenizer with a token for each byte."""

import json
from dataclasses import dataclass

from transformers import ByT5Tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}({{ call.function.arguments.city }}){% endfor %}"
    "{% endfor %}<assistant>"
)
SYSTEM = "Answer in few words, and look up what you don't know."
TOOL = {"name": "weather", "parameters": {"type": "object"}}
START = 1_780_000_000


def save_tokenizer(folder, template=TEMPLATE):
    by_byte = ByT5Tokenizer(extra_ids=0)
    by_byte.chat_template = template
    by_byte.save_pretrained(folder)
    return str(folder)


def as_events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


@dataclass
class Call:
    session: int
    turn: int
    time: int
    messages: list
    """Without the system prompt."""
    reply: dict

    @property
    def id(self):
        return f"id-{self.session}-{self.turn}"

    @property
    def text(self):
        """The prompt as TEMPLATE renders it."""
        turns = (f"<{each['role']}>{_said(each)}" for each in self.messages)
        return f"[weather]<system>{SYSTEM}{''.join(turns)}<assistant>"

    @property
    def ids(self):
        return list(self.text.encode())

    @property
    def output(self):
        return len(self.reply["content"])


def _said(message):
    return message["content"] + "(Oslo)" * len(message.get("tool_calls", ()))


def _traffic():
    """Two sessions take three turns each. The first reply calls a tool."""
    histories = [[{"role": "user", "content": f'{name} asks: "é\\?"\n'}] for name in ("Al", "Bo")]
    for number in range(6):
        turn, session = divmod(number, 2)
        reply = {"role": "assistant", "content": f"Reply {number}" + "." * number}
        then = {"role": "user", "content": f"What's next after {number}?"}
        if turn == 0:
            function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
            reply["tool_calls"] = [{"id": "call", "type": "function", "function": function}]
            then = {"role": "tool", "tool_call_id": "call", "content": "Rain, then more rain."}
        yield Call(session, turn, START + 10 * number, histories[session], reply)
        histories[session] = [*histories[session], reply, then]


CALLS = list(_traffic())


def chat_request(call):
    messages = [{"role": "system", "content": SYSTEM}, *call.messages]
    return {"model": "m", "messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def chat(call):
    response = {"choices": [{"message": call.reply}], "usage": {"completion_tokens": call.output}}
    return {"timestamp": call.time, "request": chat_request(call), "response": response}


def anthropic(call):
    def message(each):
        if each["role"] == "tool":
            content = [{"type": "text", "text": each["content"]}]
            result = {"type": "tool_result", "tool_use_id": "call", "content": content}
            return {"role": "user", "content": [result]}
        use = {"type": "tool_use", "id": "call", "name": "weather", "input": {"city": "Oslo"}}
        blocks = [{"type": "text", "text": each["content"]}, *[use] * ("tool_calls" in each)]
        return {"role": each["role"], "content": blocks}

    request = {
        "model": "m",
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "messages": list(map(message, call.messages)),
        "tools": [{"name": "weather", "input_schema": TOOL["parameters"]}],
    }
    cached = len(call.ids) - 5
    usage = {"input_tokens": 5, "cache_read_input_tokens": cached, "output_tokens": call.output}
    return {"timestamp": call.time, "request": request, "response": {"usage": usage}}


def _items(message):
    if message["role"] == "user":
        return [message]
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": "call", "output": message["content"]}]
    content = [{"type": "output_text", "text": message["content"]}]
    calls = [
        {"type": "function_call", "call_id": "call", **each["function"]}
        for each in message.get("tool_calls", ())
    ]
    return [{"type": "message", "id": "msg", "role": "assistant", "content": content}, *calls]


def responses(call, chained=False):
    messages = call.messages[-1:] if chained else call.messages
    request = {
        "model": "m",
        "instructions": SYSTEM,
        "input": [item for each in messages for item in _items(each)],
        "tools": [{"type": "function", **TOOL}],
    }
    if chained and call.turn:
        request["previous_response_id"] = f"id-{call.session}-{call.turn - 1}"
    usage = {"output_tokens": call.output}
    response = {"id": call.id, "output": _items(call.reply), "usage": usage, "text": {}}
    return {"request": request, "response": {**response, "created_at": call.time}}


def dynamo(call, block):
    hashes = [hash(tuple(call.ids[: at + block])) for at in range(0, len(call.ids), block)]
    replay = {
        "trace_block_size": block,
        "input_length": len(call.ids),
        "input_sequence_hashes": hashes,
    }
    request = {"request_received_ms": call.time * 1000, "output_tokens": call.output}
    return dynamo_event("request_end", request={**request, "replay": replay})


def dynamo_event(kind, **more):
    return {"event": {"schema": "dynamo.request.trace.v1", "event_type": kind, **more}}


def aiperf_raw(call, payload=chat_request):
    about = {"conversation_id": f"session-{call.session}", "turn_index": call.turn}
    chunks = [json.dumps({"choices": [{"delta": {"content": c}}]}) for c in call.reply["content"]]
    return {
        "metadata": {**about, "request_start_ns": call.time * 10**9},
        "payload": payload(call),
        "status": 200,
        "responses": [{"packets": [{"name": "data", "value": c}]} for c in [*chunks, "[DONE]"]],
    }


def aiperf_inputs(calls, payload=chat_request):
    def payloads(session):
        return [{**payload(c), "max_tokens": c.output} for c in calls if c.session == session]

    return {"data": [{"session_id": str(each), "payloads": payloads(each)} for each in (0, 1)]}
