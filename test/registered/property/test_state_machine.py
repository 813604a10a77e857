"""Hypothesis plays the rules of the model check, and shrinks a failure to its fewest steps."""

import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sglang.test.ci.ci_register import register_cpu_ci

from support.model_check.world import CHOICES, RULES, open_world

register_cpu_ci(est_time=12, suite="unit")

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)


def _drawn(choices):
    return {name: st.sampled_from(values) for name, values in choices.items()}


def _as_rule(name):
    def step(self, **arguments):
        self.world.take(name, **arguments)

    step.__name__ = step.__qualname__ = name
    applies = precondition(lambda self: RULES[name].applies(self.world))
    return applies(rule(**_drawn(RULES[name].arguments))(step))


def machine_for(shape):
    class Machine(RuleBasedStateMachine):
        world = None

        @initialize(**_drawn(CHOICES | {"shape": (shape,)}))
        def start(self, **choices):
            self.exits = ExitStack()
            self.world = self.exits.enter_context(open_world(choices))
            # Hypothesis switches rules off at random, and every other one needs a request.
            for after in range(2):
                self.world.take("submit", **_FIRST_TURNS, after=after, wording=after)
                self.world.take("prefill")

        def teardown(self):
            if self.world is not None:
                with self.exits:
                    if sys.exception() is None:  # or a second failure would hide the first
                        self.world.wind_down()

    return type("Machine", (Machine,), {name: _as_rule(name) for name in RULES})


_FIRST_TURNS = {"part": 8, "more": 17, "output": 9, "namespace": None, "priority": 0, "hint": None}


@pytest.fixture(autouse=True)
def files_outside_the_checkout(tmp_path_factory):
    set_hypothesis_home_dir(tmp_path_factory.getbasetemp() / "hypothesis")


@pytest.mark.parametrize("shape", CHOICES["shape"])
def test_every_step_agrees_with_the_reference(shape):
    run_state_machine_as_test(machine_for(shape), settings=SEEDED)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
