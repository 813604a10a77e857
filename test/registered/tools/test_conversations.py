"""The conversation writer and player."""

import sys
import threading

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from unified_cache.tools.client import ClientError, Generation
from unified_cache.tools.conversations import PlayedTurn, Turn, play, reusable_tokens, write_turns

register_cpu_ci(est_time=1, suite="unit")


class Parrot:
    """A client whose reply repeats the length of the prompt."""

    def __init__(self, on_request=lambda prompt: None):
        self.on_request = on_request

    def generate(self, prompt, length, logprobs):
        self.on_request(prompt)
        return Generation([len(prompt)] * length, [], 0)


def test_the_seed_decides_the_turns():
    assert write_turns(50, seed=1) == write_turns(50, seed=1) != write_turns(50, seed=2)


def test_conversations_interleave_fork_and_share_system_prompts():
    turns = write_turns(160)
    links = [(turn.parent, index) for index, turn in enumerate(turns) if turn.parent is not None]
    openings = [turn.tokens[:96] for turn in turns if turn.parent is None]
    assert len(turns) == 160
    assert all(parent < index for parent, index in links)
    assert any(index - parent > 1 for parent, index in links)
    assert len({parent for parent, _ in links}) < len(links)
    assert len(set(openings)) <= 3 < len(openings)


def test_a_long_run_stays_inside_a_small_context():
    played = play(Parrot(), write_turns(2000))
    assert max(len(turn.prompt + turn.reply.output_ids) for turn in played) < 1024


def test_no_users_is_refused():
    with pytest.raises(ValueError, match="users must be 1 or more"):
        write_turns(5, users=0)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_turn_continues_its_parents_prompt_and_reply(concurrency):
    turns = [Turn(None, (7, 8), 1), Turn(None, (9,), 1), Turn(0, (5,), 2), Turn(2, (6,), 1)]
    prompts = [turn.prompt for turn in play(Parrot(), turns, concurrency=concurrency)]
    assert prompts == [[7, 8], [9], [7, 8, 2, 5], [7, 8, 2, 5, 4, 4, 6]]


def test_unrelated_turns_are_in_flight_together():
    together = threading.Barrier(3, timeout=60)
    client = Parrot(lambda _: together.wait())
    assert len(list(play(client, [Turn(None, (1,), 1)] * 3, concurrency=3))) == 3


def test_a_failed_request_ends_the_play():
    def refuse(_):
        raise ClientError("refused")

    with pytest.raises(ClientError, match="refused"):
        list(play(Parrot(refuse), write_turns(20)))


@pytest.mark.parametrize(
    ("second_prompt", "reusable"),
    [([9, 2, 3], 0), ([1, 2, 9, 4], 2), ([1, 2, 3], 2), ([1, 2, 3, 4, 5, 6], 4)],
    ids=["unrelated", "fork", "repeat", "follow-up"],
)
def test_reusable_tokens(second_prompt, reusable):
    reply = Generation([4, 5], [], 0)
    played = [PlayedTurn([1, 2, 3], reply), PlayedTurn(second_prompt, reply)]
    assert reusable_tokens(played) == reusable


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
