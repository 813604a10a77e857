"""When a trace's requests are sent on a simulated clock. Importing this does not import SGLang."""

import math
import random
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from statistics import fmean
from typing import NamedTuple

from unified_cache.replay.step_times import StepTimes
from unified_cache.traces.workload import Workload

_TURNS_EACH = 24
MOST_SECONDS = 86400
MOST_SESSIONS = 4096
MOST_RUNNING = 512
"""Each request that can run takes a row as long as the longest, so a replay allows no more."""


class Turn(NamedTuple):
    place: int
    """The request's index in the workload."""
    delay: float
    """Seconds from its client's last reply, or from the start."""
    lap: int = 0
    """How often the trace has been gone through before. Laps share no prefix."""
    joins: bool = False
    """Whether its conversation's earlier turns are left out."""


Client = Iterator[Turn]
"""It has one request in flight at a time."""


class Load(ABC):
    """The figures cover the seconds from `begin` to `end`, or to the last reply."""

    begin: float
    end = math.inf
    concurrency = MOST_RUNNING

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @abstractmethod
    def clients(self) -> Iterable[Client]:
        """The same at every call."""

    @abstractmethod
    def counts(self, turn: Turn, now: float) -> bool:
        """Whether what happens to the turn at that time is past the warm-up."""

    @abstractmethod
    def as_json(self) -> dict[str, object]: ...

    def text(self, turn: Turn) -> tuple["array[int]", "array[int]"]:
        prompt, output = self.workload.text(turn.place)
        prompt[0] += turn.lap * self.workload.pieces
        return prompt, output


class Arrivals(Load):
    """Each request is sent at its own time, whatever the server does."""

    def __init__(self, workload: Workload, rate: float | None = None, warmup: int = 0) -> None:
        """`rate` stretches the times to so many requests a second, or spaces a trace that has none
        evenly. The first `warmup` requests do not count.
        """
        super().__init__(workload)
        known = [record.seconds for record in workload.records if record.seconds is not None]
        first, span = min(known, default=0), max(known, default=0) - min(known, default=0)
        if len(known) == len(workload) and (span or rate is None):
            stretch = 1 if rate is None else (len(known) - 1) / rate / span
            self._times = [(seconds - first) * stretch for seconds in known]
        elif rate is not None:
            self._times = [place / rate for place in range(len(workload))]
        else:
            raise ValueError("the trace has no times. Give --rate or --sessions.")
        self._rate, self._warmup = rate, warmup
        self.begin = min(self._times[warmup:], default=0)

    def clients(self) -> Iterable[Client]:
        return (iter([Turn(place, time)]) for place, time in enumerate(self._times))

    def counts(self, turn: Turn, now: float) -> bool:
        return turn.place >= self._warmup

    def as_json(self) -> dict[str, object]:
        return {"rate": self._rate, "sessions": None}


class Sessions(Load):
    """So many conversations go on at once. Each sends a turn after its last reply and the pause
    that the trace shows, and is replaced when it ends.

    They join one by one over the first half of the warm-up, each at a random turn, as they would
    be found on a server that has run for long. The warm-up is half as long as what is measured.
    """

    def __init__(self, workload: Workload, sessions: int, seconds: float, seed: int = 0) -> None:
        super().__init__(workload)
        self.begin, self.end = seconds / 2, 3 * seconds / 2
        self.concurrency = min(sessions, MOST_RUNNING)
        self._sessions, self._seed = sessions, seed
        self._conversations = conversations_of(workload)

    def counts(self, turn: Turn, now: float) -> bool:
        return now >= self.begin

    def as_json(self) -> dict[str, object]:
        return {"rate": None, "sessions": self._sessions}

    def clients(self) -> Iterable[Client]:
        laps = [count() for _ in self._conversations]
        return (self._client(number, laps) for number in range(self._sessions))

    def _client(self, number: int, laps: Sequence[Iterator[int]]) -> Client:
        # With a generator of its own, a client sends the same turns to every cache.
        rng, conversations = random.Random(f"{self._seed} {number}"), self._conversations
        (chosen,) = rng.choices(range(len(conversations)), list(map(len, conversations)))
        first, *rest = conversations[chosen][rng.randrange(len(conversations[chosen])) :]
        joins_at = self.begin / 2 * (number + 1) / self._sessions
        turns = [first._replace(delay=joins_at, joins=first != conversations[chosen][0]), *rest]
        while True:
            lap = next(laps[chosen])
            yield from (turn._replace(lap=lap) for turn in turns)
            turns = conversations[chosen := rng.randrange(len(conversations))]


def usual_seconds(workload: Workload, sessions: int, times: StepTimes) -> float:
    """Long enough for many turns of each session, and for the sessions to join no faster than their
    first prompts can be computed.
    """
    prompt, output = mean_lengths(workload)
    prefill = times.prefill([(0, prompt)])
    pause = fmean(turn.delay for turns in conversations_of(workload) for turn in turns)
    turn = pause + prefill + output * times.decode([prompt])
    return min(max(_TURNS_EACH * turn, 4 * sessions * prefill), MOST_SECONDS)


def mean_lengths(workload: Workload) -> tuple[int, float]:
    """Of the prompts, and of the replies."""
    prompt = round(fmean(record.input_length for record in workload.records))
    return prompt, fmean(record.output_length for record in workload.records)


def conversations_of(workload: Workload) -> list[list[Turn]]:
    """A trace that does not record when replies ended gives the time between two requests as the
    pause, which is too long by the reply's own time.
    """
    records, conversations = workload.records, []
    for places in workload.conversations():
        turns = [Turn(places[0], 0)]
        for before, place in pairwise(places):
            earlier, sent = records[before], records[place].seconds
            since = earlier.recorded.end / 1000 if earlier.recorded else earlier.seconds
            turns.append(Turn(place, 0 if sent is None or since is None else max(sent - since, 0)))
        conversations.append(turns)
    return conversations
