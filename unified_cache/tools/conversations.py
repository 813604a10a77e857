"""Write interleaved multi-turn conversations, and play them against any SGLang server."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from unified_cache.tools.client import Client, Generation

__all__ = ["Lengths", "PlayedTurn", "Turn", "play", "reusable_tokens", "write_text", "write_turns"]

_TOKEN_IDS = range(16, 256)  # valid in every vocabulary, and above most models' special tokens
_SYSTEM_PROMPT_SHARES = (6, 3, 1)
_CHANCE_TO_LEAVE = 0.15
_CHANCE_TO_EDIT = 0.1


@dataclass(frozen=True)
class Lengths:
    """The least and the most tokens of each part of a conversation, and its most turns."""

    system_prompt: tuple[int, int] = (96, 192)
    message: tuple[int, int] = (8, 64)
    reply: tuple[int, int] = (8, 40)
    turns: int = 7


_CHAT = Lengths()


@dataclass(frozen=True)
class Turn:
    """One request: an earlier turn's prompt and reply, if it has a parent, and then `tokens`."""

    parent: int | None
    """The index of the turn that this one continues."""
    tokens: tuple[int, ...]
    reply_length: int
    after: int | None = None
    """The index of an earlier turn to wait for, though this one does not continue it."""


@dataclass(frozen=True)
class PlayedTurn:
    prompt: list[int]
    reply: Generation


def write_text(rng: random.Random, length: int) -> tuple[int, ...]:
    return tuple(rng.choices(_TOKEN_IDS, k=length))


def write_turns(
    count: int, *, users: int = 8, seed: int = 0, lengths: Lengths = _CHAT
) -> list[Turn]:
    """Return the next `count` requests of `users` people who are chatting at the same time.

    Each opens with one of a few system prompts, now and then edits the last message, which forks
    the conversation, and after a few turns makes way for someone new.
    """
    if users < 1:
        raise ValueError(f"users must be 1 or more, not {users}.")
    rng = random.Random(seed)

    def text(bounds: tuple[int, int]) -> tuple[int, ...]:
        return write_text(rng, rng.randint(*bounds))

    system_prompts = [text(lengths.system_prompt) for _ in _SYSTEM_PROMPT_SHARES]
    histories: list[list[int]] = [[] for _ in range(users)]
    turns = []
    for index in range(count):
        history = rng.choice(histories)
        if len(history) == lengths.turns or rng.random() < _CHANCE_TO_LEAVE:
            history.clear()
        elif len(history) > 1 and rng.random() < _CHANCE_TO_EDIT:
            history.pop()
        parent = history[-1] if history else None
        opening = () if history else rng.choices(system_prompts, _SYSTEM_PROMPT_SHARES)[0]
        turns.append(Turn(parent, opening + text(lengths.message), rng.randint(*lengths.reply)))
        history.append(index)
    return turns


def play(
    client: Client,
    turns: Sequence[Turn],
    *,
    concurrency: int = 4,
    logprobs: bool = False,
    before_each: Callable[[list[int]], object] = lambda prompt: None,
) -> Iterator[PlayedTurn]:
    """Send the turns, up to `concurrency` at once, and yield their results in order.

    A turn waits for its parent's reply. With a concurrency of 1, every server gets the requests in
    the same order, so that their cached tokens can be compared.
    """
    results: list[Future[PlayedTurn]] = []

    def send(turn: Turn) -> PlayedTurn:
        if turn.after is not None:
            results[turn.after].result()
        prompt = list(turn.tokens)
        if turn.parent is not None:
            parent = results[turn.parent].result()
            prompt = parent.prompt + parent.reply.output_ids + prompt
        before_each(prompt)
        return PlayedTurn(prompt, client.generate(prompt, turn.reply_length, logprobs=logprobs))

    pool = ThreadPoolExecutor(concurrency)
    try:
        for turn in turns:
            results.append(pool.submit(send, turn))
        for result in results:
            yield result.result()
    finally:
        # A caller that was interrupted must not wait for the requests in flight.
        pool.shutdown(wait=False, cancel_futures=True)


def reusable_tokens(played: Iterable[PlayedTurn]) -> int:
    """Count the prompt tokens that a cache with no limit, able to resume anywhere, would serve."""
    prefixes: dict[tuple[int, int], int] = {}  # a trie, from (node, next token) to node
    reusable = 0
    for turn in played:
        prefix = 0
        # The last output token is never fed back, and the last prompt token is always computed.
        for position, token in enumerate(turn.prompt + turn.reply.output_ids[:-1]):
            reusable += (prefix, token) in prefixes and position < len(turn.prompt) - 1
            prefix = prefixes.setdefault((prefix, token), len(prefixes) + 1)
    return reusable
