"""The default policy against stock's `lru` on generated mixes, and the habits on more seeds."""

import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import script
from support.inputs.configs import write
from support.inputs.families import FAMILIES

register_cpu_ci(est_time=200, suite="nightly")

benchmark = script("benchmark_habits")


@pytest.mark.parametrize("seed", range(30))
def test_a_mix_is_at_most_two_points_behind(seed):
    result = benchmark.play_mix(seed)
    assert result.ours >= result.stock - 0.02, result


@pytest.mark.parametrize("seed", range(30, 46))
def test_so_is_one_with_each_cache_at_its_defaults_and_it_keeps_its_batch(seed, tmp_path):
    families = "gpt-oss", "gemma-4", "qwen3.5", "nemotron-3"
    lines = [f"--model-path {write(tmp_path / name, FAMILIES[name])}" for name in families]
    result = benchmark.play_mix(seed, lines=lines)
    assert result.ours >= result.stock - 0.02, result
    assert result.batch >= 0.95, result


def run_habits(*options):
    return CliRunner().invoke(benchmark.main, ["habits", *options], catch_exceptions=False)


def test_every_habit_holds_on_two_more_seeds():
    result = run_habits("--seed", "1", "--seeds", "2")
    assert result.exit_code == 0, result.output
    assert f"{2 * len(benchmark.CASES)} of {2 * len(benchmark.CASES)} hold" in result.output


def test_the_command_fails_if_a_habit_does_not_hold(monkeypatch):
    name = "edits-of-an-earlier-turn"  # where both caches hit all there is
    monkeypatch.setattr(benchmark, "CASES", {name: benchmark.CASES[name]})
    monkeypatch.setattr(benchmark, "HABIT_SLACK", -1)  # it asks for a lead of 100 points
    result = run_habits()
    assert result.exit_code == 1
    assert "0 of 1 hold" in result.output


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
