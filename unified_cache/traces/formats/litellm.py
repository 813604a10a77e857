"""LiteLLM's spend logs. `chat_log` reads them, once `as_request` has rewritten each row.

The request is in `proxy_server_request`, and the row's own `messages` is usually empty.
"""

import json
import re

from unified_cache.traces.exchange import has_request
from unified_cache.traces.fields import Row, decoded, quote
from unified_cache.traces.trace import Notes, Place, TraceError

_BODY = "proxy_server_request"
_GENERATES = re.compile("completion|responses|messages", re.IGNORECASE)
"""Matches the `call_type` of a call that generates text."""
_PROMPT = ("messages", "prompt", "input", "system", "instructions", "tools", "body")
_CUT = re.compile(r"\.\.\. \((?:litellm_)?truncated (?:skipped )?\d+ chars")
_REDACTED = '"redacted-by-litellm"'


def is_record(row: Row) -> bool:
    return _BODY in row or ("call_type" in row and "startTime" in row)


def as_request(place: Place, row: Row, notes: Notes) -> Row | None:
    """The row in a form that `find_exchange` reads. None, with a note, if there is none to play."""
    body, kind = decoded(row.get(_BODY)), row.get("call_type")
    if isinstance(body, dict) and has_request(body):
        record = {**row, "messages": None, "request": body}
    else:
        record = body = {**row, "messages": decoded(row.get("messages")) or None}
    prompt = json.dumps([body.get(name) for name in _PROMPT])
    if kind and not _GENERATES.search(str(kind)):
        notes.add(place, f"a call of type {quote(kind)}", "It was skipped.")
    elif row.get("status") == "failure":
        notes.add(place, "a request that failed", "It was skipped.")
    elif str(row.get("cache_hit")).lower() == "true":
        notes.add(place, "a request that LiteLLM's own cache answered", "It was skipped.")
    elif _REDACTED in prompt or not has_request(record):
        remedy = "LiteLLM needs store_prompts_in_spend_logs, and no turn_off_message_logging."
        notes.add(place, "a request whose prompt LiteLLM did not keep", f"It was skipped. {remedy}")
    elif _CUT.search(prompt):
        remedy = "Run it with MAX_STRING_LENGTH_PROMPT_IN_DB above the longest message's length."
        raise TraceError(place, f"LiteLLM cut this prompt short. {remedy}")
    else:
        return record
    return None
