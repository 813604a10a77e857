"""Draws mixes of habits, pools or launch lines, and changes of traffic, and plays them."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import exp, log
from pathlib import Path
from random import Random
from statistics import mean
from typing import NamedTuple

import habits
from habits import Habit, Text, Writer
from unified_cache.names import BACKEND
from unified_cache.replay.settings import SHAPES, STATES_PER_REQUEST, Settings
from unified_cache.sizing.rule import Sizes

REQUESTS = 600
_REQUEST_TABLE = 1 << 28
"""SGLang 1.0.1 takes about so many bytes of shared memory for it."""

Client = partial[Habit]
"""A habit with all its arguments but the writer."""


@dataclass(frozen=True)
class Mix:
    seed: int
    phases: list[list[Client]]
    """The phases are equally long, and in each the clients take turns at random."""
    settings: Settings
    stock: Settings
    line: str = ""

    def texts(self) -> list[Text]:
        return _write(self.seed, self.phases)

    def __str__(self) -> str:
        phases = (" + ".join(client.func.__name__ for client in phase) for phase in self.phases)
        return f"{', then '.join(phases)}; {self.line or self.settings.describe_pools()}"


def draw_mix(seed: int, lines: Sequence[str] = ()) -> Mix:
    """Both caches get the same pools, or else what each would make of one of the launch `lines`."""
    rng = Random(seed)
    phases = [[_client(rng) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]
    lengths = [len(prompt) + len(output) for prompt, output in _write(seed, phases)]
    if lines:
        return _on_a_launch_line(rng, seed, phases, lengths, rng.choice(lines))
    running, window = rng.choice([1, 4, 16]), rng.choice([128, 1024])
    chunk = rng.choice([1024, 2048, 8192])
    # Beside what the running requests take, each pool has room for this many requests' ends.
    kept = partial(_between, rng, 8, 400)
    settings = Settings(
        shape=rng.choice(SHAPES),
        page=rng.choice([1, 16, 64]),
        window=window,
        chunk=chunk,
        max_running=running,
        context=max(lengths),
        tokens=max(lengths) + int((running + kept()) * mean(lengths)),
        window_tokens=2 * chunk + (2 * running + kept()) * (window + 256),
        states=STATES_PER_REQUEST * running + kept(),
    )
    return Mix(seed, phases, settings, as_stock(settings))


def as_stock(settings: Settings) -> Settings:
    return replace(settings, backend=None, policy=None)


def _on_a_launch_line(
    rng: Random, seed: int, phases: list[list[Client]], lengths: list[int], line: str
) -> Mix:
    from unified_cache.launch.facts import read_facts
    from unified_cache.launch.serving import serving

    page, running = rng.choice([1, 64]), rng.choice([1, 4, 16, 64])
    flags = [*shlex.split(line), "--page-size", str(page)]
    needs = read_facts(flags).needs
    # Stock's split must have room for the longest request, and for a few to run.
    least = max(lengths) + needs.prefill_tokens
    room = running + _between(rng, 8, 400)
    sizes = Sizes(least + int(room * mean(lengths)), least + room * needs.window, 10 + 2 * room)
    memory = _REQUEST_TABLE + sizes.bytes_at(needs.slot_bytes)
    ours, stock = (
        replace(serving(flags, memory, running, cache).settings, context=max(lengths))
        for cache in (BACKEND, None)
    )
    name = Path(flags[flags.index("--model-path") + 1]).name
    shown = f"{name}, page {page}, {memory / (1 << 30):.1f} GiB, {running} in flight"
    return Mix(seed, phases, ours, stock, shown)


class Played(NamedTuple):
    hits: list[int]
    """Each request's."""
    running: float
    """The mean number of requests that decode together."""


def play(texts: Iterable[Text], settings: Settings) -> Played:
    import torch

    from unified_cache.replay.engine import open_engine
    from unified_cache.replay.playback import Pacing, admit_all, one_thread, without_advice
    from unified_cache.replay.scheduler import Scheduler

    with one_thread(), torch.inference_mode(), open_engine(settings) as engine:
        without_advice(engine)
        scheduler = Scheduler(engine)
        hits = [hit for _, hit in admit_all(scheduler, texts, Pacing(scheduler))]
        engine.link.finish()
        engine.check_idle()
    return Played(hits, scheduler.decoded_tokens / max(scheduler.decode_steps, 1))


def hit_rates(texts: Sequence[Text], settings: Settings) -> tuple[float, float]:
    """This cache's, and then that of stock's `lru` in the same pools."""
    prompts = sum(len(prompt) for prompt, _ in texts)
    ours, stock = (sum(play(texts, side).hits) / prompts for side in (settings, as_stock(settings)))
    return ours, stock


def _write(seed: int, phases: list[list[Client]]) -> list[Text]:
    writer, texts = Writer(seed), list[Text]()
    for phase in phases:
        streams = habits.interleave(writer, (client(writer) for client in phase), len(phase))
        texts += islice(streams, REQUESTS // len(phases))
    return texts


def _between(rng: Random, least: int, most: int) -> int:
    """Each factor of two is as likely as any other."""
    return round(exp(rng.uniform(log(least), log(most))))


def _client(rng: Random) -> Client:
    size = partial(_between, rng)
    system = rng.choice([0, size(50, 2000)])

    def draw(habit: Callable[..., Habit], **ranges: tuple[int, int]) -> Client:
        return partial(habit, **{name: size(*bounds) for name, bounds in ranges.items()})

    def chat(**manner: float) -> Client:
        counts = {"users": (4, 100), "turns": (2, 12)}
        sizes = {"opening": (50, 4000), "question": (30, 600), "answer": (20, 400)}
        return partial(draw(habits.chat, **sizes, **counts), system=system, **manner)

    choices: list[Callable[[], Client]] = [
        chat,
        lambda: chat(echo=rng.choice([0, 0.5])),
        lambda: chat(tail=rng.randint(2, 12)),
        lambda: chat(tail=size(16, 600)),
        lambda: partial(chat(cut=size(4, 200)), answer=size(200, 2000)),
        lambda: partial(habits.chat, users=size(100, 300), turns=2, opening=100),
        lambda: chat(edits=rng.uniform(0.1, 0.4)),
        lambda: draw(
            habits.rotation, agents=(4, 60), turns=(3, 12), opening=(1000, 8000), step=(100, 1500)
        ),
        lambda: draw(
            habits.truncation, users=(4, 40), system=(50, 2000), turn=(100, 600), kept=(4, 12)
        ),
        lambda: draw(habits.samples, length=(200, 4000), each=(2, 16), live=(1, 20)),
        lambda: draw(
            habits.second_questions, length=(1000, 12000), question=(10, 300), live=(1, 30)
        ),
        lambda: draw(
            habits.compaction, system=(2000, 14000), turn=(300, 2500), turns=(2, 8), live=(1, 10)
        ),
        lambda: draw(habits.subagents, opening=(8000, 40000), calls=(10, 150)),
        lambda: draw(habits.revisions, length=(3000, 12000), each=(2, 8), live=(1, 20)),
        lambda: draw(habits.drifting_documents, length=(500, 6000), every=(2, 16), reach=(3, 40)),
        lambda: draw(habits.popular_documents, length=(500, 6000), documents=(10, 300)),
        lambda: draw(habits.job, length=(500, 6000), prefixes=(5, 120)),
        lambda: draw(
            habits.tree_search, opening=(200, 3000), step=(50, 400), steps=(6, 40), live=(1, 16)
        ),
        lambda: partial(habits.one_offs, length=size(200, 6000), system=system),
    ]
    return rng.choice(choices)()
