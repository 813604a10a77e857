"""scripts/model_check.py counts its steps, and a failure's command fails in the same way."""

import gc
import logging
import runpy
import sys

import pytest
import torch
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from support.model_check import walk
from unified_cache.core.tree.tier import Tier

register_cpu_ci(est_time=2, suite="unit")


@pytest.fixture
def model_check(monkeypatch):
    # The script tunes its whole process, which here is pytest's.
    logger = logging.getLogger("unified_cache")
    for owner, name in ((gc, "freeze"), (logger, "setLevel"), (torch, "set_num_threads")):
        monkeypatch.setattr(owner, name, lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(walk, "EPISODE_STEPS", 60)
    main = runpy.run_path(str(ROOT / "scripts" / "model_check.py"))["main"]
    return lambda options: CliRunner().invoke(main, options)


def test_it_takes_as_many_steps_as_asked(model_check):
    result = model_check("--steps 150 --seed 3")
    assert result.exit_code == 0, result.output
    tally, verdict = result.stdout.splitlines()
    counts = dict(item.rsplit(maxsplit=1) for item in tally.split(", "))
    assert sum(int(counts.get(name, 0)) for name in walk.RULES) == 150
    assert verdict.startswith("Passed 150 steps with seed 3")


def test_it_can_play_every_episode_on_shared_pools(model_check, monkeypatch):
    played = []
    monkeypatch.setattr(walk, "steps_of", lambda world, _: played.append(world.settings) or [])
    assert model_check(f"--steps {54 * 60} --shared").exit_code == 0
    assert all(settings.shared for settings in played)
    assert len({(settings.shape, settings.policy) for settings in played}) == 27


@pytest.mark.parametrize("pools", ["", "--shared"])
def test_a_failure_says_how_to_reproduce_it(model_check, monkeypatch, pools):
    monkeypatch.setattr(Tier, "_windows_reach", lambda tier, *_: not tier.windows)
    first = model_check(f"--steps 3000 --seed 3 {pools}")
    report = first.output[first.output.index("Traceback") :]
    again = model_check(report.rpartition("scripts/model_check.py")[-1])
    assert first.exit_code == again.exit_code == 1
    assert "deepest available" in report
    assert again.output.endswith(report)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
