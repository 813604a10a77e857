"""The KL checks, for any model on any server.

A test class inherits them, sets the class attributes, and has a class-scoped `server` fixture
whose value has a `url` and a `log()`. Nothing here depends on the device.
"""

import random

import pytest

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from unified_cache.tools.client import Client
from unified_cache.tools.consistency import compare
from unified_cache.tools.conversations import Turn, write_turns

MARGIN = 16
OUR_CACHE = ["--radix-cache-backend", "unified-cache"]


def shared_length(first, second):
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Script:
    """Writes turns of about `scale` tokens, each of which starts with a token of its own."""

    def __init__(self, scale, seed):
        self.turns = []
        self._scale = scale
        self._random = random.Random(seed)

    def text(self, length):
        return tuple(self._random.choices(range(256, 512), k=length))

    def add(self, parent=None, opening=()):
        length = self._random.randrange(self._scale, 2 * self._scale)
        message = (16 + len(self.turns), *self.text(length))
        reply_length = self._random.randrange(self._scale // 2, self._scale)
        self.turns.append(Turn(parent, opening + message, reply_length))
        return len(self.turns) - 1


class KlChecks:
    max_kl = 1e-9
    pool_tokens: int
    """The size of the FULL pool: enough for a round of conversations, but not its cold runs."""
    grid = 1
    """Prefixes can be resumed at multiples of this."""
    scale: int
    """The length of a message, roughly."""
    conversations = 3
    resumes_anywhere = False
    """Whether a prefix can be resumed where no request has stopped or forked before."""

    @pytest.fixture
    def client(self, server):
        assert "source=registered('unified-cache')" in server.log()
        return Client(server.url)

    def test_interleaved_branches_on_recycled_slots(self, client):
        for seed in range(2):
            script = Script(self.scale, seed)
            first = [script.add() for _ in range(self.conversations)]
            second = [script.add(parent) for parent in first]
            for parent in [*second, *first]:  # a plain follow-up of each, and then a fork
                script.add(parent)

            report = compare(client, script.turns)

            self.check(report, script.turns, evicting=False)
            # Each prompt was computed twice, less its hit. The next round gets used slots.
            prompted = sum(len(request.turn.prompt) for request in report.requests)
            assert 2 * prompted - sum(report.cached_tokens) > self.pool_tokens

    def test_forks_inside_a_shared_prompt(self, client):
        script = Script(self.scale, seed=2)
        shared = script.text(3 * self.scale + 5)
        for _ in range(3):
            script.add(opening=shared)

        report = compare(client, script.turns, concurrency=1)

        self.check(report, script.turns, evicting=False)
        first, second, third = report.cached_tokens
        assert (first, third) == (0, self.aligned(len(shared))), report.cached_tokens
        if self.resumes_anywhere:
            assert second == third, report.cached_tokens

    def check(self, report, turns, *, evicting):
        """Assert both KL limits and each request's cached tokens. Returns how many fell short."""
        assert report.prefill_vs_decode <= self.max_kl, f"KL is {report.prefill_vs_decode}"
        assert report.hit_vs_cold <= self.max_kl, f"KL is {report.hit_vs_cold}"
        short = 0
        for index, request in enumerate(report.requests):
            least, most = self.expected_hit(turns, index, len(request.turn.prompt))
            allowed = range(0 if evicting else least, most + 1, self.grid)
            assert request.cached_tokens in allowed, f"turn {index} of {report.cached_tokens}"
            short += request.cached_tokens < least
        return short

    def expected_hit(self, turns, index, prompt_length):
        """The least and most that a turn hits if nothing is evicted: equal for a plain follow-up.

        They differ where a sibling, which may or may not have run yet, shares more with it.
        """
        turn = turns[index]
        history = prompt_length - len(turn.tokens)
        computed = max(history - 1, 0)  # a reply's last token is never fed back
        with_siblings = (
            history + shared_length(turn.tokens, other.tokens)
            for other in turns
            if other.parent == turn.parent and other is not turn
        )
        least = self.aligned(computed)
        if turn.parent is not None and not SPLITS_PREFILL_AT_A_FORK:
            # A prefill leaves one state there, which may keep a margin, and this reply left none.
            asked = history - turns[turn.parent].reply_length
            least = self.aligned(asked - MARGIN) if least <= asked else least
        return least, self.aligned(max(with_siblings, default=computed))

    def aligned(self, length):
        return length - length % self.grid


class KlChecksUnderPressure(KlChecks):
    """For models that are quick enough to serve far more than the pools hold."""

    def test_conversations_that_evict_each_other(self, client):
        turns = write_turns(60, users=12)

        report = compare(client, turns)

        assert self.check(report, turns, evicting=True) > 0, "nothing was evicted"
