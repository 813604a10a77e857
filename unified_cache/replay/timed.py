"""Plays a load against one cache on a simulated clock, for throughput and time to first token.

The clock moves by each batch's step time. As in SGLang, a prefill goes before decoding, so a long
one stalls every reply. Copies to and from the host take no time.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from unified_cache.engine.objects import Batch, Req
from unified_cache.replay.engine import Engine
from unified_cache.replay.load import Client, Load, Turn
from unified_cache.replay.outcome import Outcome, Timing, check_playable
from unified_cache.replay.playback import Clock, Tally, does_not_fit, fields_of, playing
from unified_cache.replay.release import release
from unified_cache.replay.scheduler import (
    DECODE_STEPS,
    Model,
    Request,
    Scheduler,
    StalledError,
    Wrapper,
)
from unified_cache.replay.settings import Settings
from unified_cache.replay.step_times import StepTimes

# Arrivals beyond this many tokens in flight wait outside the server, to spare the memory here.
_MOST_IN_FLIGHT = 1 << 26


class _TimedModel(Model):
    def __init__(self, times: StepTimes, clock: Clock) -> None:
        self._times, self._clock = times, clock

    def prefill(self, batch: Batch, requests: list[Request]) -> None:
        spans = [(req.prefix_len, req.extend_end) for req in batch.reqs]
        self._clock.seconds += self._times.prefill(spans)


class _TimedScheduler(Scheduler):
    """Admits no more often than a server does, which matters once order decides who waits."""

    def __init__(
        self, engine: Engine, times: StepTimes, clock: Clock, wrap: Wrapper | None
    ) -> None:
        super().__init__(engine, _TimedModel(times, clock), wrap)
        self._ordered = 0
        self._full_at: int | None = None
        """How many were running when a request last found no room."""

    def _admit(self) -> list[Request]:
        # SGLang's `batch_is_full` lasts until a request leaves, unless the model has windows.
        if self._full_at == len(self.running) > 0 and not self.chunked:
            return []
        self._full_at = None
        admitted = super()._admit()
        self._ordered = len(self.waiting)
        if self.verdict == release().verdicts.NO_TOKEN and not self.engine.settings.has_window:
            self._full_at = len(self.running) + sum(each is not self.chunked for each in admitted)
        return admitted

    def _order(self, waiting: list[Req], running: Batch) -> list[Req]:
        """While one prefill fills every batch, ordering the same queue again only takes time."""
        left = self.chunked and self.chunked.req.seqlen - self.chunked.req.extend_end
        if left and left > self.engine.settings.chunk and len(waiting) == self._ordered:
            return waiting
        return super()._order(waiting, running)


class _Sent(NamedTuple):
    seconds: float
    number: int
    turn: Turn
    client: Client


class _Player:
    def __init__(
        self, load: Load, scheduler: Scheduler, times: StepTimes, clock: Clock, tally: Tally
    ) -> None:
        self.in_flight: dict[Request, _Sent] = {}
        self.prompts: list[int] = []
        self.ceilings: list[int] = []
        self._load, self._scheduler, self._tally = load, scheduler, tally
        self._times, self._clock = times, clock
        self._best = load.workload.ceilings(scheduler.engine.settings.page)
        self._due: list[_Sent] = []
        self._numbers = count()
        self._first_tokens: list[float] = []
        self._ended = self._replies = self._output_tokens = self._tokens_in_flight = 0

    def play(self, advance: Callable[[], object]) -> Timing:
        load, clock, scheduler = self._load, self._clock, self._scheduler
        for client in load.clients():
            self._send_next(client)
        percent, is_open = 0, load.end == inf
        while clock.seconds < load.end and (self._due or self.in_flight):
            self._take_arrivals()
            if prefilled := scheduler.prefill():
                self._note_first_tokens(prefilled)
                self._note_replies(prefilled)
            elif scheduler.running:
                self._decode()
            elif self.in_flight:
                scheduler.wait()
            else:
                clock.seconds = min(self._due[0].seconds, load.end)
            done = max(clock.seconds / load.end, self._ended / len(load.workload) * is_open)
            while percent < min(int(100 * done), 100):
                percent += 1
                # Ranking a long queue in every round leaves gigabytes of holes in glibc's heap.
                ctypes.CDLL(None).malloc_trim(0)
                advance()
        now = clock.seconds
        unanswered = [sent for each, sent in self.in_flight.items() if not each.req.output_ids]
        waits = [now - sent.seconds for sent in (*unanswered, *self._due) if sent.seconds < now]
        seconds = now - load.begin
        return Timing(seconds, self._replies, self._output_tokens, self._first_tokens + waits)

    def _send_next(self, client: Client) -> None:
        if (turn := next(client, None)) is not None:
            seconds = self._clock.seconds + turn.delay
            heappush(self._due, _Sent(seconds, next(self._numbers), turn, client))

    def _take_arrivals(self) -> None:
        due, load = self._due, self._load
        while due and due[0].seconds <= self._clock.seconds:
            if self._tokens_in_flight > _MOST_IN_FLIGHT:
                return
            sent = heappop(due)
            fields = fields_of(load.workload.records[sent.turn.place])
            prompt, output = load.text(sent.turn)
            request = self._scheduler.submit(prompt, output, **fields)
            request.req.time_stats.wait_queue_entry_time = sent.seconds
            self.in_flight[request] = sent
            self._tokens_in_flight += len(request.prompt)

    def _decode(self) -> None:
        """Up to the next reply or arrival."""
        clock, running = self._clock, list(self._scheduler.running)
        each = self._times.decode([request.req.seqlen for request in running])
        until = min(self._due[0].seconds if self._due else self._load.end, self._load.end)
        steps = DECODE_STEPS
        if clock.seconds < until < clock.seconds + steps * each:
            steps = int((until - clock.seconds) / each) + 1
        clock.seconds += each * self._scheduler.decode(steps)
        self._note_replies(running)

    def _note_first_tokens(self, prefilled: list[Request]) -> None:
        now = self._clock.seconds
        for request in prefilled:
            sent = self.in_flight[request]
            is_first = len(request.req.output_ids) == 1 and not request.req.retracted_stain
            if is_first and self._load.counts(sent.turn, now):
                if not self.prompts and self._tally.stopwatch:
                    del self._tally.stopwatch.calls[:]  # the warm-up's
                self._first_tokens.append(now - sent.seconds)
                self.prompts.append(len(request.prompt))
                self.ceilings.append(0 if sent.turn.joins else self._best[sent.turn.place])
                self._tally.add(request)

    def _note_replies(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.remaining:
                sent = self.in_flight.pop(request)
                self._ended += 1
                self._tokens_in_flight -= len(request.prompt)
                if self._load.counts(sent.turn, self._clock.seconds):
                    self._replies += 1
                    self._output_tokens += len(request.output)
                self._send_next(sent.client)


def play_timed(
    load: Load,
    settings: Settings,
    times: StepTimes,
    *,
    times_the_cache: bool = False,
    advance: Callable[[], object] = lambda: None,
) -> Outcome:
    """The outcome has the requests in the order of their first tokens. `advance` is called for each
    percent of the way. Raises as `play` does.
    """
    check_playable(load.workload, settings, 0)
    with playing(load.workload, settings, times_the_cache) as (engine, clock, tally):
        scheduler = _TimedScheduler(engine, times, clock, tally.wrap)
        player = _Player(load, scheduler, times, clock, tally)
        try:
            timing = player.play(advance)
        except StalledError as error:
            record = load.workload.records[player.in_flight[error.request].turn.place]
            raise does_not_fit(record, settings) from None
        if not player.prompts:
            raise ValueError(
                "no request got its first token in the measured time. Raise --seconds."
            )
        outcome = tally.outcome(scheduler, player.prompts)
    return replace(outcome, timing=timing, ceiling_hits=sum(player.ceilings))
