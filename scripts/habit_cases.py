"""Everyday traffic on which a cache that learns can fall behind LRU, or both can miss."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import habits
from habits import Text, Writer
from unified_cache.replay.settings import Settings

Texts = Callable[[Writer], Iterable[Text]]

_AMPLE = Settings(tokens=1 << 20, window_tokens=1 << 19, states=2048, max_running=1, context=40_000)
_SHORT = {"tokens": 100_000, "max_running": 4}


@dataclass(frozen=True)
class Case:
    write: Texts
    settings: Settings
    warmup: int
    least: float
    """The hit rate that is there to be had, where stock's is lower."""

    def texts(self, seed: int) -> list[Text]:
        return list(self.write(Writer(seed)))


CASES: dict[str, Case] = {}


def _case(shape: str, warmup: int = 0, least: float = 0, **pools: Any) -> Callable[[Texts], None]:
    def register(write: Texts) -> None:
        settings = replace(_AMPLE, shape=shape, **pools)
        CASES[write.__name__.replace("_", "-")] = Case(write, settings, warmup, least)

    return register


# With memory to spare


@_case("swa+mamba", least=0.45)
def template_rewrites_the_tail(writer: Writer) -> Iterable[Text]:
    for _ in range(32):
        prompt = writer.exactly(64 * writer.randint(20, 60) + writer.randrange(4))
        yield prompt, writer.about(40)
        yield prompt[:-5] + writer.about(100), writer.about(40)


@_case("mamba", least=0.6)
def samples_of_one_prompt(writer: Writer) -> Iterable[Text]:
    for _ in range(16):
        prompt = writer.exactly(64 * writer.randint(4, 20))
        yield from ((prompt, writer.about(20)) for _ in range(4))


@_case("swa+mamba", warmup=50)
def edits_of_an_earlier_turn(writer: Writer) -> Iterable[Text]:
    turns = list(habits.conversation(writer, writer.about(2000), 50, 300, 200))
    yield from turns
    for at in sorted(writer.sample(range(10, 45), 5), reverse=True):
        prompt, output = turns[at]
        yield prompt + output + writer.about(200), writer.about(20)


@_case("mamba", chunk=1024)
def forks_inside_a_long_prompt(writer: Writer) -> Iterable[Text]:
    return islice(habits.revisions(writer, 24_000, each=2, live=4), 12)


@_case("mamba", warmup=400)
def two_tenants_two_habits(writer: Writer) -> Iterable[Text]:
    """The first never sends outputs back, and the second does."""
    busy = habits.chat(writer, users=16, turns=5, echo=0)
    return chain(islice(busy, 400), islice(habits.chat(writer, 4, 4, answer=1000), 40))


# Short of memory


@_case("full", warmup=300, **_SHORT)
def documents_drift(writer: Writer) -> Iterable[Text]:
    return islice(habits.drifting_documents(writer, 2300, every=8, reach=20), 1500)


@_case("full", warmup=600, **_SHORT)
def small_job_after_a_large_one(writer: Writer) -> Iterable[Text]:
    large, small = (habits.job(writer, 1500, prefixes) for prefixes in (120, 35))
    return chain(islice(large, 600), islice(small, 140))


@_case("mamba", warmup=12, least=0.8, chunk=1024, states=25)
def agents_from_a_cold_start(writer: Writer) -> Iterable[Text]:
    return islice(habits.rotation(writer, agents=12, turns=4, opening=12_000, step=1000), 48)


@_case("swa+mamba", warmup=50, **_SHORT, window_tokens=40_000, states=60, chunk=2048)
def truncated_histories(writer: Writer) -> Iterable[Text]:
    return islice(habits.truncation(writer, users=24, system=1000, turn=300, kept=8), 400)


@_case("mamba", warmup=50, **_SHORT, states=60)
def tree_search(writer: Writer) -> Iterable[Text]:
    return islice(habits.tree_search(writer, opening=1500, step=150, steps=20, live=8), 400)


@_case("swa", warmup=250, page=1, window=128, tokens=80_000, window_tokens=60_000, chunk=2048)
def retries_beside_a_job(writer: Writer) -> Iterable[Text]:
    """A retry resumes one token short of its prompt's end. The job keeps LRU missing."""
    clients = habits.samples(writer, 4000, each=2, live=6), habits.job(writer, 600, 150)
    return (next(client) for client in writer.choices(clients, (3, 7), k=1000))


@_case("swa", warmup=50, **_SHORT, window_tokens=40_000, chunk=2048)
def chat_among_one_offs(writer: Writer) -> Iterable[Text]:
    clients = habits.chat(writer, 16, 6, opening=1500), habits.one_offs(writer, 2000)
    return islice(habits.interleave(writer, iter(clients), len(clients)), 400)
