"""SGLang's --log-requests and --export-metrics-to-file, which hold the prompts as it served them.

A request is logged twice: when it is received, and when it has finished. The metrics repeat the
second event. Files come in any order, so either event may be read first, and either may be missing.
The first to be read adds the request, and the other amends it: "received" supplies the time of
arrival, and "finished" the output's length.

    rows        received a  |  finished b (9 tokens)  |  finished a (5 tokens)  |  received c
    requests    a with 5 tokens of output, b with 9, and c with 1 and a warning
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from unified_cache.traces import fields
from unified_cache.traces.fields import LOG_LEVEL_REMEDY, Row, inner, quote, refuse_if_cut
from unified_cache.traces.formats import Reading
from unified_cache.traces.timeline import TokenizedRequests
from unified_cache.traces.trace import Place, Trace, TraceError

OPENAI, RECEIVED, FINISHED = "request.received.openai", "request.received", "request.finished"

_SCOPES = ("cache_salt", "extra_key", "lora_path")
_MEDIA = ("image_data", "video_data", "audio_data")
_FOR_EACH_PROMPT = ("rid", "text", "input_ids", "sampling_params", *_SCOPES, *_MEDIA)
_WARM_UP_TEXT, _WARM_UP_IDS, _WARM_UP_TOKENS = "The capital city of France is", [10, 11, 12], 8


def is_record(row: Row) -> bool:
    is_event = row.get("event") in (OPENAI, RECEIVED, FINISHED) and "obj" in row
    return is_event or isinstance(row.get("request_parameters"), str)


class _Half(NamedTuple):
    """A request of which one event has been read."""

    number: int | None
    """Its number in the timeline, or None if it was not added."""
    place: Place
    logged: float | None


class SglangLog:
    def __init__(self, reading: Reading) -> None:
        self._prompts, self._notes = reading.prompts, reading.notes
        self._requests = TokenizedRequests(reading.block_size, reading.notes)
        self._timeline = self._requests.timeline
        self._unfinished: dict[Hashable, list[_Half]] = {}
        self._unreceived: dict[Hashable, list[_Half]] = {}
        """Requests that wait for their other event, by `_key`."""
        self._samples: Counter[Hashable] = Counter()
        self._seen: set[int] = set()
        self._exact_times: dict[int, float] = {}
        """Times of arrival from `meta_info`, by number in the timeline."""
        self._last_end = 0.0
        self._longest, self._latest_start = 0, 0.0
        """The most tokens, and the latest arrival, of any request that finished."""
        self._first_openai: Place | None = None

    def add(self, place: Place, row: Row) -> None:
        event = row.get("event")
        if event == OPENAI:  # the event that follows it has the prompt's tokens
            self._first_openai = self._first_openai or place
        elif event == RECEIVED:
            for here, request in _requests_in(place, _object(place, row, "obj")):
                self._received(here, request, _logged(place, row))
        elif event == FINISHED:
            meta = _object(place, _object(place, row, "out"), "meta_info")
            for here, request in _requests_in(place, _object(place, row, "obj")):
                self._finished(here, request, meta, _logged(place, row))
        elif "request_parameters" in row:
            for here, request in _requests_in(place, _object(place, row, "request_parameters")):
                self._finished(here, request, row, None)
        else:
            self._notes.add(place, "a line that records no request", "It was skipped.")

    def finish(self) -> Trace | None:
        if self._first_openai and not self._seen:
            cause = "only the events of the OpenAI API are here."
            remedy = "Give the whole log, written at --log-requests-level 3."
            raise TraceError(self._first_openai, f"{cause} {remedy}")
        for halves in self._unfinished.values():
            for half in halves:
                self._without_end(half)
        # Prefer exact times if every request has one. A line's own time is in local time, and in
        # the text format it has only whole seconds.
        if len(self._exact_times) == len(self._timeline):
            for number, time in self._exact_times.items():
                self._timeline.times[number] = time
        return self._requests.finish()

    def _received(self, place: Place, request: Row, logged: float | None) -> None:
        if self._is_skipped(place, request) or self._is_repeated(place, request, logged):
            return
        key = _key(request)
        ends = self._unreceived.get(key)
        # A client may reuse an id, so pair this only with an end that was logged after it.
        if ends and _in_order(logged, ends[-1].logged):
            end = ends.pop(next(at for at, end in enumerate(ends) if _in_order(logged, end.logged)))
            if end.number is not None and logged is not None:
                self._timeline.times[end.number] = logged
        else:
            number = self._add_request(place, request, self._last_end if logged is None else logged)
            self._unfinished.setdefault(key, []).append(_Half(number, place, logged))

    def _finished(self, place: Place, request: Row, meta: Row, logged: float | None) -> None:
        if self._is_skipped(place, request):
            return
        latency, sent = (
            fields.number(meta.get(name)) for name in ("e2e_latency", "response_sent_to_client_ts")
        )
        key, reason = _key(request), inner(meta, "finish_reason")
        if self._is_repeated(place, request, latency, sent) or self._is_extra(key, request, reason):
            return
        # A streamed request may have no time of its own, but it ended after the one before it.
        self._last_end = logged or sent or self._last_end
        exact = fields.number(meta.get("request_received_ts"))
        if exact is None and sent is not None:
            exact = sent - (latency or 0)
        output = 0
        if meta.get("completion_tokens") is not None:
            output = fields.length(place, meta, "completion_tokens", least=0)
        has_run = output > 0 or reason.get("type") != "abort"
        if (number := self._take_unfinished(key, logged)) is None:
            if has_run:
                start = logged - (latency or 0) if logged else exact or self._last_end
                number = self._add_request(place, request, start)
            self._unreceived.setdefault(key, []).append(_Half(number, place, logged))
        if not has_run:
            self._notes.add(
                place, "a request that was aborted before any output", "It was skipped."
            )
            if number is not None:
                self._timeline.drop(number)
        elif number is not None:
            self._timeline.set_output_length(number, output)
            if exact is not None:
                self._exact_times[number] = exact
            tokens = self._timeline.input_length(number)
            self._longest = max(self._longest, tokens + output)
            self._latest_start = max(self._latest_start, (logged or 0) - (latency or 0))
            self._requests.check_length(place, tokens, fields.integer(meta.get("prompt_tokens")))

    def _without_end(self, half: _Half) -> None:
        """Keep or drop a request that has no "finished" event.

        Its client may have left, or it was still running, or SGLang refused it. It is taken as
        refused if later requests finished, and it is longer than any that did.
        """
        was_running = _in_order(self._latest_start, half.logged)
        number = None if was_running else half.number
        if number is not None and self._timeline.input_length(number) > self._longest:
            kind = "a request with no end, and longer than all that have one"
            self._notes.add(half.place, kind, "It was skipped, as too long for the server.")
            self._timeline.drop(number)
        else:
            effect = "It is played with one token of output."
            self._notes.add(half.place, "a request whose end is not in the log", effect)

    def _take_unfinished(self, key: Hashable, logged: float | None) -> int | None:
        halves = self._unfinished.get(key)
        if not halves or not _in_order(halves[-1].logged, logged):
            return None
        if len(halves) == 1:
            del self._unfinished[key]
        return halves.pop().number

    def _add_request(self, place: Place, request: Row, time: float) -> int:
        ids = request.get("input_ids")
        prompt = self._prompts.completion(place, request["text"] if ids is None else ids)
        if any(request.get(name) for name in _MEDIA):
            effect = "They take no tokens, and prompts are compared without them."
            self._notes.add(place, "images and other media", effect)
        if request.get("session_params"):
            effect = "It is played without the earlier turns, which SGLang held for it."
            self._notes.add(place, "a request with session_params", effect)
        scope = tuple(str(request.get(name) or "") for name in _SCOPES)
        return self._timeline.add(self._requests.arrival(place, time, prompt, 1, scope))

    def _is_skipped(self, place: Place, request: Row) -> bool:
        """Whether the request is not to be played. Raises if its prompt is missing or cut."""
        if _is_the_servers_own(request):
            self._notes.add(place, "an event of a health check or the warm-up", "It was skipped.")
            return True
        ids, text = request.get("input_ids"), request.get("text")
        if request.get("input_embeds") is not None:
            self._notes.add(place, "an event with input_embeds", "It was skipped.")
            return True
        if ids is None and text is None:
            raise TraceError(
                place, f"SGLang left the prompt out of this record. {LOG_LEVEL_REMEDY}"
            )
        refuse_if_cut(place, text if ids is None else ids)
        return False

    def _is_repeated(self, place: Place, request: Row, *times: float | None) -> bool:
        """Whether the event was read before, as with two log targets, or a log and its metrics."""
        mark = hash((str(request.get("rid")), *times))
        if mark in self._seen and request.get("rid") is not None:
            self._notes.add(place, "an event that was read before", "It counts once.")
            return True
        self._seen.add(mark)
        return False

    def _is_extra(self, key: Hashable, request: Row, reason: Row) -> bool:
        """Whether this is a surplus "finished" event of a request with `n` samples.

        SGLang logs one for the shared prefill and one for each sample. The first sample's counts.
        """
        if (samples := _samples(request)) == 1:
            return False
        if reason.get("type") == "length" and reason.get("length") == 0:
            return True
        self._samples[key] += 1
        return self._samples[key] % samples != 1


def _in_order(start: float | None, end: float | None) -> bool:
    return start is None or end is None or start <= end


def _object(place: Place, row: Row, name: str) -> Row:
    if not isinstance(value := fields.decoded(fields.required(place, row, name)), dict):
        raise TraceError(place, f"{name} must be an object, not {quote(value)}.")
    return value


def _requests_in(place: Place, batch: Row) -> Iterator[tuple[Place, Row]]:
    """Split a batch, whose fields are lists, into its requests. A single request stays as it is."""
    ids = batch.get("input_ids")
    prompts = batch.get("text") if ids is None else ids
    if not isinstance(prompts, list) or (ids is not None and not _has_lists(prompts)):
        yield place, batch
        return
    refuse_if_cut(place, prompts)
    lists = {name: each for name in _FOR_EACH_PROMPT if isinstance(each := batch.get(name), list)}

    def request(number: int) -> Row:
        return {
            **batch,
            **{name: each[number] for name, each in lists.items() if number < len(each)},
        }

    # SGLang has repeated the batch for each sample.
    count = max(1, len(prompts) // _samples(request(0)))
    for number in range(count):
        yield place.inside(f"request {number + 1}") if count > 1 else place, request(number)


def _has_lists(prompts: list[object]) -> bool:
    return bool(prompts) and isinstance(prompts[0], list)


def _samples(request: Row) -> int:
    sampling = inner(request, "sampling_params")
    is_beam_search = (fields.integer(sampling.get("beam_width")) or 1) > 1
    return 1 if is_beam_search else max(1, fields.integer(sampling.get("n")) or 1)


def _key(request: Row) -> Hashable:
    """What pairs a request's events: its id, or its prompt if `n` gives each sample a new id."""
    if (samples := _samples(request)) == 1:
        return str(request.get("rid"))
    names = ("text" if request.get("input_ids") is None else "input_ids", *_SCOPES)
    return hash((samples, *(str(request.get(name)) for name in names)))


def _is_the_servers_own(request: Row) -> bool:
    if str(request.get("rid")).startswith("HEALTH_CHECK"):
        return True
    is_warm_up = request.get("text") == _WARM_UP_TEXT or request.get("input_ids") == _WARM_UP_IDS
    return is_warm_up and inner(request, "sampling_params").get("max_new_tokens") == _WARM_UP_TOKENS


def _logged(place: Place, row: Row) -> float | None:
    """Seconds since 1970, if the server's time zone is this machine's."""
    if isinstance(time := row.get("timestamp"), str):
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromisoformat(time).timestamp()
    parsed = fields.time(place, row, "timestamp")
    return parsed.timestamp() if isinstance(parsed, datetime) else parsed
