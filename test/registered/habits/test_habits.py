"""The default policy against stock's `lru`, on clients' everyday habits."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import script
from unified_cache.replay.settings import Settings

register_cpu_ci(est_time=40, suite="unit")

benchmark, habits, mixes = map(script, ("benchmark_habits", "habits", "mixes"))


@pytest.mark.parametrize("name", benchmark.CASES)
def test_a_habit_is_at_most_half_a_point_behind_and_gets_what_is_there(name):
    result = benchmark.play_habit(name, seed=0)
    assert result.ours >= result.stock - 0.005
    assert result.ours >= benchmark.CASES[name].least


@pytest.mark.parametrize("answer", [30, 200])
@pytest.mark.parametrize(
    ("spare", "share"), [(10, 0.8), (15, 0.85), (20, 0.95), (21, 0.96), (24, 0.96), (40, 0.98)]
)
def test_in_strict_rotation_nearly_every_state_serves_a_turn(answer, spare, share):
    """Twenty conversations, and `spare` states beside the three that the running request takes."""
    writer = habits.Writer(0)
    team = [habits.conversation(writer, writer.about(4000), 11, 1500, answer) for _ in range(20)]
    texts = [next(conversation) for _ in range(11) for conversation in team]
    pools = {"tokens": 1 << 19, "states": spare + 3, "max_running": 1, "context": 40_000}
    hits = mixes.play(texts, Settings(shape="mamba", chunk=1024, **pools)).hits
    turns = zip(hits[20:], texts, strict=False)  # each with the one before it
    resumed = sum(hit >= len(prompt) - 128 for hit, (prompt, _) in turns)
    assert resumed >= share * 10 * min(spare, 20)


@pytest.mark.parametrize("answer", [30, 300])
def test_a_new_server_learns_from_the_first_turns_of_a_long_rotation(answer):
    """What to keep for the second round is a guess, as no turn has shown where clients resume."""
    writer = habits.Writer(0)
    team = [habits.conversation(writer, writer.about(4000), 4, 1500, answer) for _ in range(60)]
    texts = [next(conversation) for _ in range(4) for conversation in team]
    pools = {"tokens": 1 << 20, "states": 72 + 3, "max_running": 1, "context": 40_000}
    hits = mixes.play(texts, Settings(shape="mamba", chunk=2048, **pools)).hits
    missed = [hit < len(prompt) - 128 for hit, (prompt, _) in zip(hits[60:], texts, strict=False)]
    assert sum(missed[60:]) < 120 / 20


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
