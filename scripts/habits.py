"""What clients do, as endless seeded streams of prompts and outputs.

A given size is a typical one. Each use draws its own, from half of it to half as much again.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from itertools import count, cycle, islice
from random import Random

import numpy as np

Tokens = array  # of "q"
Text = tuple["Tokens[int]", "Tokens[int]"]
Habit = Iterator[Text]

_VOCABULARY = 150_000


class Writer(Random):
    """Random choices, and tokens that no other text has."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._tokens = np.random.default_rng(seed)

    def exactly(self, length: int) -> "Tokens[int]":
        return array("q", self._tokens.integers(_VOCABULARY, size=length).tobytes())

    def about(self, length: int) -> "Tokens[int]":
        return self.exactly(self.randint(-(-length // 2), length * 3 // 2))


def interleave(writer: Writer, sources: Iterator[Habit], live: int) -> Habit:
    """A request from a random one of `live` sources. The next source replaces one that ends."""
    active = list(islice(sources, live))
    while active:
        at = writer.randrange(len(active))
        if (text := next(active[at], None)) is None:
            active[at : at + 1] = islice(sources, 1)
        else:
            yield text


def conversation(
    writer: Writer,
    opening: "Tokens[int]",
    turns: int,
    question: int,
    answer: int,
    *,
    echo: float = 1,
    tail: int = 0,
    cut: int = 0,
    edits: float = 0,
) -> Habit:
    """The client sends back the share `echo` of each output, and other tokens for the rest. The
    template renders each prompt's last `tail` tokens anew. An output comes back without about
    its last `cut` tokens. With the chance `edits`, the user goes back to an earlier turn.
    """
    histories = [opening]
    for _ in range(turns):
        if writer.random() < edits:
            del histories[writer.randrange(len(histories)) + 1 :]
        prompt, output = histories[-1] + writer.about(question), writer.about(answer)
        yield prompt + writer.exactly(tail), output
        kept = 0 if tail else int(len(output) * echo)
        if cut:
            kept = max(kept - writer.randint(1, 2 * cut), 0)
        histories.append(prompt + output[:kept] + writer.exactly((len(output) - kept) // 4))


def chat(
    writer: Writer,
    users: int,
    turns: int,
    *,
    system: int = 0,
    opening: int = 200,
    question: int = 100,
    answer: int = 100,
    echo: float = 1,
    tail: int = 0,
    cut: int = 0,
    edits: float = 0,
) -> Habit:
    """Users return at random. Conversations have `turns` turns on average."""
    shared = writer.exactly(system)
    return interleave(
        writer,
        (
            conversation(
                writer,
                shared + writer.about(opening),
                writer.randint(1, 2 * turns - 1),
                question,
                answer,
                echo=echo,
                tail=tail,
                cut=cut,
                edits=edits,
            )
            for _ in count()
        ),
        users,
    )


def rotation(writer: Writer, agents: int, turns: int, opening: int, step: int) -> Habit:
    """Agents take turns in a fixed order. After `turns` rounds, new ones take over."""
    while True:
        team = [conversation(writer, writer.about(opening), turns, step, 30) for _ in range(agents)]
        yield from (next(agent) for _ in range(turns) for agent in team)


def truncation(writer: Writer, users: int, system: int, turn: int, kept: int) -> Habit:
    """Once a conversation has `kept` turns, its client drops the older half of them."""
    shared = writer.exactly(system)
    histories: list[list[Tokens[int]]] = [[] for _ in range(users)]
    while True:
        history = writer.choice(histories)
        if len(history) >= kept:
            del history[: kept // 2]
        question, output = writer.about(turn), writer.about(60)
        yield sum(history, shared) + question, output
        history.append(question + output)


def samples(writer: Writer, length: int, each: int, live: int = 1) -> Habit:
    """The same prompt several times."""

    def one(prompt: "Tokens[int]") -> Habit:
        return ((prompt, writer.about(40)) for _ in range(each))

    return interleave(writer, (one(writer.about(length)) for _ in count()), live)


def second_questions(writer: Writer, length: int, question: int, live: int) -> Habit:
    """Each document gets two questions."""

    def one(document: "Tokens[int]") -> Habit:
        return ((document + writer.about(question), writer.about(60)) for _ in range(2))

    return interleave(writer, (one(writer.about(length)) for _ in count()), live)


def compaction(writer: Writer, system: int, turn: int, turns: int, live: int) -> Habit:
    """After some turns a summary replaces the history, but not the session's own system prompt."""

    def one(own: "Tokens[int]") -> Habit:
        for _ in range(2):
            yield from conversation(writer, own + writer.about(turn), turns, turn, 100)

    return interleave(writer, (one(writer.about(system)) for _ in count()), live)


def subagents(writer: Writer, opening: int, calls: int) -> Habit:
    """A long session pauses after each turn, while short ones make so many calls."""
    helpers = chat(writer, 4, 5, system=1000, question=300, answer=150)
    while True:
        for text in conversation(writer, writer.about(opening), 6, 800, 200):
            yield text
            yield from islice(helpers, calls)


def revisions(writer: Writer, length: int, each: int, live: int) -> Habit:
    """A long text is sent several times, each with a change somewhere in its later part."""

    def one(text: "Tokens[int]") -> Habit:
        for _ in range(each):
            yield text, writer.about(20)
            at = writer.randrange(len(text) // 3, len(text))
            text = text[:at] + writer.exactly(len(text) - at)

    return interleave(writer, (one(writer.about(length)) for _ in count()), live)


def drifting_documents(writer: Writer, length: int, every: int, reach: int) -> Habit:
    """A new document comes `every` so many questions. About the last `reach` are asked about."""
    documents: deque[Tokens[int]] = deque(maxlen=16 * reach)
    for number in count():
        if number % every == 0:
            documents.appendleft(writer.about(length))
        at = min(int(writer.expovariate(1 / reach)), len(documents) - 1)
        yield documents[at] + writer.about(80), writer.about(16)


def popular_documents(writer: Writer, length: int, documents: int) -> Habit:
    """Questions on fixed documents, whose popularity follows Zipf's law."""
    texts = [writer.about(length) for _ in range(documents)]
    weights = [1 / rank for rank in range(1, documents + 1)]
    while True:
        yield writer.choices(texts, weights)[0] + writer.about(80), writer.about(16)


def job(writer: Writer, length: int, prefixes: int) -> Habit:
    """Goes round the same prefixes, with a new question each time."""
    for prefix in cycle([writer.about(length) for _ in range(prefixes)]):
        yield prefix + writer.about(100), writer.about(8)


def tree_search(writer: Writer, opening: int, step: int, steps: int, live: int) -> Habit:
    """Each request continues one of the last few that its search has made."""

    def one() -> Habit:
        paths = deque([writer.about(opening)], maxlen=6)
        for _ in range(steps):
            prompt, output = writer.choice(paths) + writer.about(20), writer.about(step)
            yield prompt, output
            paths.append(prompt + output)

    return interleave(writer, (one() for _ in count()), live)


def one_offs(writer: Writer, length: int, system: int = 0) -> Habit:
    shared = writer.exactly(system)
    while True:
        yield shared + writer.about(length), writer.about(50)
